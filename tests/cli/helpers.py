import subprocess
import sys
from pathlib import Path


def python(code):
    """What a new process prints."""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def command(line):
    return subprocess.run([sys.executable, "-m", "confser", *line.split()], capture_output=True, text=True)


def imported_by(line):
    """The top-level packages that a command imports."""
    report = "print(*{name.partition('.')[0] for name in sys.modules})"
    code = f"import atexit, sys; atexit.register(lambda: {report})\n"
    code += f"import confser.cli; confser.cli.main({line.split()})"
    return set(python(code).splitlines()[-1].split())


def damage(path, found):
    """Flip one bit of these bytes in the file."""
    content = bytearray(Path(path).read_bytes())
    content[content.index(found)] ^= 1
    Path(path).write_bytes(content)
