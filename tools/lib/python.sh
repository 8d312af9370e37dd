# Python environments, for the peers of the tests and the benchmarks.

# python_env FOLDER REQUIREMENTS WHAT. The environment keeps a copy of the requirements that it has met.
python_env() {
  local venv=$1 requirements=$2
  mkdir -p "${venv%/*}"
  {
    flock 9
    cmp -s "$requirements" "$venv/requirements.txt" && return
    need python3-venv
    say "installing $3 into ${venv#"$root"/}"
    quietly python3 -m venv "$venv" || die "could not make $venv"
    quietly "$venv/bin/python" -m pip install -r "$requirements" || die "could not install $requirements"
    cp "$requirements" "$venv/requirements.txt"
  } 9>"$venv.lock"
}
