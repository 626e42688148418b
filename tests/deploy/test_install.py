"""Baton installs from a wheel or a git URL, with or without a compiler, and runs anywhere."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.rig.servers import ROOT, Server

pytestmark = pytest.mark.slow


def call(*command, **options):
    return subprocess.run(
        list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **options
    ).stdout


@pytest.fixture
def source(tmp_path):
    """A repository with the files that a commit of the working tree would have."""
    folder = tmp_path / "source"
    for name in call("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if os.path.lexists(ROOT / name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name, follow_symlinks=False)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init"], ["add", "."], ["commit", "-m", "All"]):
        call(*git, *step)
    return folder


@pytest.mark.parametrize(
    ("way", "numerics"), [("wheel", "native"), ("git", "native"), ("no compiler", "reference")]
)
def test_an_installed_copy_serves(source, tmp_path, tiny, monkeypatch, way, numerics):
    target, environment = f"git+file://{source}", os.environ.copy()
    if way == "wheel":
        call(sys.executable, "-m", "build", source)  # By way of the sdist.
        [target] = source.glob("dist/*.whl")
    if way == "no compiler":
        environment |= {"CC": "no-such-compiler", "CXX": "no-such-compiler"}
    call(sys.executable, "-m", "venv", tmp_path / "venv")
    call(
        tmp_path / "venv/bin/pip", "install", "--no-deps", "--no-cache-dir", target, env=environment
    )
    shutil.rmtree(source)
    # It borrows the dependencies, but not the editable install, which is a .pth file of its own.
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tests.rig.servers.BATON", [tmp_path / "venv/bin/baton"])
    with Server.launch(tiny, "--chat-template chatml") as server:
        reply = server.post(
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2},
        )
        assert reply.status_code == 200
        assert server.workers("decode")[0]["numerics"].startswith(numerics)
        assert ("slow reference ops" in server.log) == (numerics == "reference")
