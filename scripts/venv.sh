# Sourced by the other scripts. Sets $root and $venv, and leaves the project installed in $venv.
# It keeps the caller's working directory, and writes to standard error alone.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd -P)
venv=$root/.venv

say() { echo "trainpipe: $*"; }

pip_install() { "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-warn-conflicts "$@"; }

# These are the versions for which the pinned torch has builds.
is_supported_python() { "$1" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 14))' 2>/dev/null; }

find_python() {
    local candidates=(python3 python3.14 python3.13 python3.12 python3.11 python) candidate
    [ -z "${PYTHON:-}" ] || candidates=("$PYTHON")
    for candidate in "${candidates[@]}"; do
        if is_supported_python "$candidate"; then
            echo "$candidate"
            return
        fi
    done
    say "needs Python 3.11 to 3.14, and tried: ${candidates[*]}. Install one, or name it in PYTHON." >&2
    return 1
}

create_venv() {
    local python
    python=$(find_python)
    say "creating $venv"
    # A first install that was cut short may have left half a package, which pip takes for a whole one.
    [ ! -e "$venv/.unfinished" ] || rm -rf "${venv:?}/lib" "${venv:?}/bin"
    mkdir -p "$venv"
    touch "$venv/.unfinished"
    "$python" -m venv "$venv"
}

install_torch() {
    local pin index=${TRAINPIPE_TORCH_INDEX:-https://download.pytorch.org/whl/cpu}
    pin=$(grep '^torch==' "$root/requirements.txt")
    say "installing $pin"
    if [ "$(uname -s)" = Linux ] && ! nvidia-smi -L >/dev/null 2>&1; then
        # PyPI's Linux build brings gigabytes of CUDA libraries, so look for the CPU build first.
        pip_install --no-deps "$pin+cpu" 2>/dev/null && return
        pip_install --no-deps --retries 1 --timeout 20 --index-url "$index" "$pin+cpu" 2>/dev/null && return
        say "found no CPU build of torch; taking the larger default build, which runs on a CPU too"
    fi
    pip_install "$pin"
}

install_project() {
    if [ -e "$venv/.unfinished" ] || ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
        create_venv
    fi
    "$venv/bin/python" -m pip show torch >/dev/null 2>&1 || install_torch
    say "installing the pinned requirements and the project"
    pip_install --requirement "$root/requirements.txt"
    pip_install --no-deps --editable "$root"
    # torchrec and fbgemm have builds for Linux alone, and not for every Python. With --cpu, fbgemm suits this
    # machine, whichever build of torch it got.
    if [ "$(uname -s)" != Linux ] || ! "$venv/bin/python" -m trainpipe.install --cpu; then
        say "going on without torchrec and fbgemm, which could not be installed here. Whatever uses them is"
        say "left out: torchrec's models, their tests, and the benchmark's comparison with torchrec."
        say "To try again: .venv/bin/trainpipe setup --cpu"
    fi
    rm -f "$venv/.unfinished"
}

# Changes when the checkout moves, or when what it asks to have installed or compiled does.
fingerprint() {
    local files=("$root"/{requirements.txt,pyproject.toml,setup.py} "$root"/trainpipe/tables/{kernels/c,store}/*.[ch])
    { echo "$root" && cat "${files[@]}" 2>/dev/null || true; } | cksum
}

is_ready() { [ -x "$venv/bin/python" ] && [ "$(cat "$venv/.installed" 2>/dev/null)" = "$(fingerprint)" ]; }

if ! is_ready; then
    (
        # Two first runs at once would install over each other.
        if command -v flock >/dev/null; then flock 9 || true; fi
        if ! is_ready; then
            install_project
            fingerprint >"$venv/.installed"
        fi
    ) 9<"$root/requirements.txt" >&2
fi
