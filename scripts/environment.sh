# Sourced by the scripts beside it. `prepare VERSION EXTRAS` makes an environment in the checkout, installs that
# torch and gpukit's extras into it unless they are there already, and sets $python.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
default_torch=2.13.0  # the lessons' stored outputs come from it

find_python() {
  local candidate
  for candidate in ${PYTHON:-python3 python3.13 python3.12 python3.11 python}; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  echo "gpukit needs Python 3.11 or newer. Install it, or name it: PYTHON=/path/to/python $0" >&2
  return 1
}

prepare() {
  local torch=$1 extras=$2 venv=$root/.venv base inputs
  [ "$torch" = "$default_torch" ] || venv=$root/.venv-$torch
  python=$venv/bin/python
  if ! "$python" -m pip --version >/dev/null 2>&1; then
    base=$(find_python)
    "$base" -m venv --clear "$venv"
  fi
  inputs=$(cd "$root" && find pyproject.toml hatch.toml labextension/{package.json,src,style,schema} -type f -exec cksum {} + | sort | cksum)
  if [ "$(cat "$venv/installed-$extras" 2>/dev/null)" != "$inputs" ]; then
    echo "Installing torch $torch and gpukit[$extras] into $venv. The first time, this takes a few minutes."
    "$python" -m pip install --quiet --upgrade pip
    "$python" -m pip install --quiet "torch==$torch"
    (cd "$root" && "$python" -m pip install --quiet --editable ".[$extras]")
    echo "$inputs" >"$venv/installed-$extras"
  fi
  export PATH=$venv/bin:$PATH
}
