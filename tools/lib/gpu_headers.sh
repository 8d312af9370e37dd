# The headers that the CUDA back end's fast paths are built from. Without them it still builds, and doctor says so.
# Each folder is named after its pin, so that a new pin is a new install.

readonly CUTLASS_PACKAGE=cutlass=4.3.5                        # From conda-forge. PyPI's is older, and has races.
readonly CUDNN_FRONTEND_PACKAGE=nvidia-cudnn-frontend==1.35.1 # From PyPI.

install_from_conda() {
  has_program micromamba || {
    say "$1 comes from conda-forge, which takes micromamba on PATH: see https://mamba.readthedocs.io"
    return 1
  }
  quietly micromamba create --yes --no-deps --prefix "$2" --override-channels --channel conda-forge "$1"
}

install_from_pypi() {
  python3 -m pip --version &>/dev/null || install_packages python3-pip || return
  quietly python3 -m pip install --no-deps --only-binary :all: --retries 1 --target "$2" "$1"
}

# package_folder INSTALLER PACKAGE prints where the package is. A failed install is tried again only after a day, so
# that a machine with no network does not wait for it in every command.
package_folder() {
  local folder=$builds/packages/${2//=/-}
  mkdir -p "$builds/packages"
  {
    flock 9
    if [[ ! -f $folder/complete && -z $(find "$folder.failed" -mtime -1 2>/dev/null) ]]; then
      say "installing $2 into ${folder#"$root"/}"
      rm -rf "$folder"
      if "$1" "$2" "$folder" >&2; then
        touch "$folder/complete"
      else
        touch "$folder.failed"
        say "going on without $2; remove ${folder#"$root"/}.failed to try again"
      fi
    fi
  } 9>"$builds/packages/lock"
  [[ -f $folder/complete ]] && echo "$folder"
}

# Each prints an include folder, or nothing. The variable names one of the user's own, or if empty, none.
cutlass_headers() {
  local folder
  if [[ -v MOE_CUTLASS_INCLUDE ]]; then
    echo "$MOE_CUTLASS_INCLUDE"
  elif folder=$(package_folder install_from_conda "$CUTLASS_PACKAGE"); then
    echo "$folder/include"
  fi
}

cudnn_frontend_headers() {
  local folder
  if [[ -v MOE_CUDNN_FRONTEND_INCLUDE ]]; then
    echo "$MOE_CUDNN_FRONTEND_INCLUDE"
  elif folder=$(package_folder install_from_pypi "$CUDNN_FRONTEND_PACKAGE"); then
    echo "$folder/include"
  fi
}
