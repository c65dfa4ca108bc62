"""JupyterHub config files of the user's own, which the demo's hub loads last."""

from collections.abc import Iterable
from pathlib import Path

from gpu_spawner.demo.errors import BadInputError

# Unlike traitlets' `load_subconfig`, this lets a file read and change what is set already.
_LOAD = """
from pathlib import Path

__file__ = {path!r}
exec(compile(Path(__file__).read_bytes(), __file__, "exec"))
"""


def loading(files: Iterable[Path]) -> str:
    """Config that loads these files in order. One that is not Python is refused now."""
    return "".join(_LOAD.format(path=str(_checked(file).absolute())) for file in files)


def _checked(file: Path) -> Path:
    try:
        compile(file.read_bytes(), file, "exec")
    except OSError as error:
        raise BadInputError(f"Cannot read --config {file}: {error.strerror}.") from None
    except (SyntaxError, ValueError) as error:
        raise BadInputError(
            f"--config {file} is not Python: {error}. "
            f"Write it as a jupyterhub_config.py, with lines like c.GPUSpawner.gpu_setting = 2"
        ) from None
    return file
