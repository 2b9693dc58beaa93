"""The `dcnn` console script.

`import dcnn` registers the models with timm, which imports torch and takes seconds. Help and usage errors
should not wait for that, and a job must handle Slurm's signals before it. So the script lies outside the
package, and imports the package with the registration deferred.
"""

import atexit
import gc
import importlib
import importlib.util
import io
import signal
import sys


def main() -> int:
    # By default Slurm's time-limit warning would end the process. Training installs its own handler.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    # Importing torch and Lightning creates a million long-lived objects. Full collections over them take
    # seconds, during the imports and again at exit, and free nothing.
    gc.set_threshold(*gc.get_threshold()[:2], 1000)
    atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may not encode a file name
    if "dcnn" not in sys.modules:
        _import_package_without_models()
    return importlib.import_module("dcnn.cli.main").main()


def _import_package_without_models() -> None:
    spec = importlib.util.find_spec("dcnn")
    assert spec is not None
    assert spec.loader is not None
    package = sys.modules["dcnn"] = importlib.util.module_from_spec(spec)
    vars(package)["DEFER_MODEL_REGISTRATION"] = True
    spec.loader.exec_module(package)


if __name__ == "__main__":
    sys.exit(main())
