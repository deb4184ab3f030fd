import json

import pytest

from mercer.cli import main


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    """A function that runs ``mercer`` in a temporary directory, and checks its `exit_code`.

    String arguments are split at spaces. It returns standard error after a failure, and otherwise
    standard output, which is parsed if it is a JSON summary.
    """
    monkeypatch.chdir(tmp_path)

    def run_command(*arguments, exit_code=0):
        argv = []
        for argument in arguments:
            argv += argument.split() if isinstance(argument, str) else [str(argument)]
        actual_code = main(argv)
        stdout, stderr = capsys.readouterr()
        assert actual_code == exit_code, stderr
        if exit_code:
            return stderr
        return json.loads(stdout) if stdout.startswith("{\n") else stdout

    return run_command
