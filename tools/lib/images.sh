# Cuts Fashion-MNIST down to the size of a short run.

# first_items FROM.gz TO.gz COUNT HEADER_BYTES ITEM_BYTES. An IDX header has the count in its second four bytes.
first_items() {
  local count=$3 header_bytes=$4 item_bytes=$5 big_endian
  printf -v big_endian '\\x%02x' $((count >> 24)) $((count >> 16 & 255)) $((count >> 8 & 255)) $((count & 255))
  gzip -dc "$1" >"$scratch/idx"
  {
    head -c 4 "$scratch/idx"
    printf '%b' "$big_endian"
    head -c $((header_bytes + count * item_bytes)) "$scratch/idx" | tail -c +9
  } | gzip -n >"$2"
}

# first_images FROM TO TRAIN_COUNT TEST_COUNT, after make_scratch_folder.
first_images() {
  local -A counts=([train]=$3 [t10k]=$4)
  local part
  mkdir -p "$2"
  for part in "${!counts[@]}"; do
    first_items {"$1","$2"}/"$part-images-idx3-ubyte.gz" "${counts[$part]}" 16 $((28 * 28))
    first_items {"$1","$2"}/"$part-labels-idx1-ubyte.gz" "${counts[$part]}" 8 1
  done
}
