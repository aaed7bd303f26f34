# Sourced by the test-* scripts. Their virtual environments lie outside the checkout and hold no rankwise, so that
# one environment serves every checkout.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cache=${XDG_CACHE_HOME:-$HOME/.cache}/rankwise
base_python=${PYTHON:-python3}

# use_environment NAME PINS: activate the environment. If PINS have changed, make it anew and call `install` first.
use_environment() {
    local venv=$cache/$1 pins
    pins=$("$base_python" --version; declare -f install; echo "$2")
    mkdir -p "$cache"
    exec 9>"$venv.lock"
    flock 9
    export VIRTUAL_ENV=$venv
    if [[ ! -x $venv/bin/python || ! -f $venv/pins || $(<"$venv/pins") != "$pins" ]]; then
        echo "Building $venv" >&2
        "$base_python" -m venv --clear ${venv_options:-} "$venv"
        PATH=$venv/bin:$PATH install
        echo "$pins" >"$venv/pins"
    fi
    exec 9>&-
    export PATH=$venv/bin:$PATH PYTHONPATH=$root
}

# add_packages NAME REQUIREMENTS...: put them on the path, and install them first if the cache lacks them.
add_packages() {
    local target
    target=$cache/$1-$(cksum <<<"$(python --version) ${*:2}" | cut -d ' ' -f 1)
    if [[ ! -d $target ]]; then
        mkdir -p "$cache"
        partial=$(mktemp -d "$target.XXXXXX")
        trap 'rm -rf "$partial"' EXIT
        python -m pip install --quiet --disable-pip-version-check --no-deps --no-compile --target "$partial" "${@:2}"
        mv -T "$partial" "$target" || [[ -d $target ]] # another run may have been faster
    fi
    PYTHONPATH+=:$target
}

# run_tests MARKER [PYTEST_ARGUMENTS...]: only files that use the marker are collected, since the others may import
# packages that this environment lacks.
run_tests() {
    local marker=$1 argument files
    shift
    cd "$root"
    mapfile -t files < <(grep -rlE --include='test_*.py' "mark\.$marker\b" tests | sort)
    for argument in "$@"; do
        [[ $argument == tests/* ]] && files=()
    done
    exec python tests/loopback.py python -m pytest -m "$marker" "${files[@]}" "$@"
}
