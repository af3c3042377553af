"""Commands that leave a branch's shell as it was, as `docker exec` leaves a container's."""

import os
import shlex
from collections.abc import Mapping, Sequence

_READ_VARIABLES = 'set --; while IFS= read -rd \'\' coppice_pair; do set -- "$@" "$coppice_pair"; done'


def apart(command: str, cwd: str, env: Mapping[str, str], interpreter: Sequence[str]) -> tuple[str, bytes | None]:
    """A line for the branch's shell, and its input. It looks `cwd` up afresh, since a command may have replaced it.

    The variables may be keys, so they travel as input: a line is shown in logs and exports, and to gates and watchers.
    """
    enter, words = f"cd -- {shlex.quote(cwd)}", shlex.join([*interpreter, command])
    if not env:
        return f"({enter} && exec env -- {words})", None
    pairs = [os.fsencode(f"{name}={value}") for name, value in env.items()]
    if any(b"\0" in pair for pair in pairs):
        raise ValueError("a variable can't contain a NUL byte")
    return f'({_READ_VARIABLES}; {enter} && exec env -- "$@" {words} </dev/null)', b"\0".join([*pairs, b""])
