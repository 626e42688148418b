import json
from dataclasses import dataclass

import pytest

from baton.cli.main import main
from tests.rig.servers import strict_json


@dataclass
class Ran:
    status: int | str
    out: str
    err: str
    results: dict | None


@pytest.fixture
def bench(monkeypatch, capsys, tmp_path):
    """Runs `baton bench` in this process. A start-up error's line is its status."""
    monkeypatch.setattr("baton.cli.bench.configure_logs", lambda name, level: None)

    def run(mode, flags, *words):
        output = tmp_path / "results.json"
        output.unlink(missing_ok=True)
        words = ["bench", mode, "--output-file", output, *flags.split(), *words]
        monkeypatch.setattr("sys.argv", ["baton", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            main()
        results = strict_json(output.read_text()) if output.exists() else None
        return Ran(ended.value.code, *capsys.readouterr(), results)

    return run


@pytest.fixture
def sharegpt(tmp_path):
    """Six questions, whose answers have 1 to 6 bytes."""
    records = [
        {"conversations": [{"from": "human", "value": f"Q{n}"}, {"from": "gpt", "value": "a" * n}]}
        for n in range(1, 7)
    ]
    (tmp_path / "chats.json").write_text(json.dumps(records))
    return tmp_path / "chats.json"
