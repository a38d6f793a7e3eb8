# Sourced by the other scripts, in the repository's root. Sets $PYTHON.
# With PYTHON given, that interpreter is used as it is; otherwise .venv is made and filled.

use_environment() { # EXTRAS
    if [ -z "${PYTHON:-}" ]; then
        PYTHON=$PWD/.venv/bin/python
        local stamp=.venv/installed-$1 wanted
        wanted=$(cat pyproject.toml constraints.txt | cksum)
        [ -x "$PYTHON" ] || python3 -m venv .venv
        if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
            echo "Installing into .venv" >&2
            "$PYTHON" -m pip install --quiet --constraint constraints.txt --editable ".[$1]"
            echo "$wanted" >"$stamp"
        fi
    fi
    export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH}
}
