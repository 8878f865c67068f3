"""A path behind a URL does what a local one does, and shows no secret."""

import pickle
import traceback
from pathlib import Path

import pytest

from trainpipe.checkpoint import storage
from trainpipe.checkpoint.storage import as_path


@pytest.mark.parametrize("store", ["tmp_path", "memory_store", "s3"])
def test_every_store_does_the_same(request, store):
    folder = as_path(request.getfixturevalue(store)) / "run"
    assert not folder.exists()
    (folder / "inner").mkdir(parents=True)
    storage.write_whole(folder / "small", b"0123456789")
    with storage.writing(folder / "inner/large") as file:
        file.write(b"abc")
    with pytest.raises(KeyError), storage.writing_whole(folder / "half") as file:
        file.write(b"half")
        raise KeyError
    with storage.writing_whole(folder / "whole") as file:
        file.write(b"whole")

    assert sorted(folder.iterdir()) == [folder / "inner", folder / "small", folder / "whole"]
    assert [(folder / name).is_dir() for name in ("inner", "small", "absent")] == [True, False, False]
    assert pickle.loads(pickle.dumps(folder / "whole")).read_text() == "whole"
    assert storage.size_of(folder / "inner" / "large") == 3
    storage.read_into(folder / "small", 2, buffer := bytearray(3))
    assert buffer == b"234"
    with pytest.raises(OSError, match="small ends before byte 11"):
        storage.read_into(folder / "small", 8, buffer)
    for _ in range(2):
        (folder / "small").unlink(missing_ok=True)
        storage.remove_tree(folder / "inner")
    assert list(folder.iterdir()) == [folder / "whole"]
    with pytest.raises(FileNotFoundError):
        (folder / "small").read_bytes()


@pytest.mark.parametrize("store", ["tmp_path", "memory_store", "s3"])
def test_a_name_is_never_taken_for_a_glob(request, store):
    folder = as_path(request.getfixturevalue(store))
    for name in ("run[1]", "run1", "run[1]x"):
        (folder / name / "inner").mkdir(parents=True)
        storage.write_whole(folder / name / "inner/file", name.encode())
    assert storage.sizes_under(folder / "run[1]") == {"inner/file": 6}
    storage.remove_tree(folder / "run[1]")
    assert sorted(path.name for path in folder.iterdir()) == ["run1", "run[1]x"]


@pytest.mark.parametrize(
    "url",
    [
        "s3://name:hunter2@bucket/run",
        "s3://name:hunter2/hunter3@bucket/run/",
        "s3://hunter2@bucket/run",
        "s3://bucket/run?token=hunter2/hunter3&sig=hunter4",
    ],
)
def test_a_secret_is_kept_for_opening_and_never_shown(url):
    path = as_path(url) / "a"
    assert (str(path), path.parent.name) == ("s3://bucket/run/a", "run")
    assert path.url == url.rstrip("/").replace("/run", "/run/a")
    assert "hunter" not in repr(path)


@pytest.mark.parametrize("login", ["name:hunter2@", "name:hunter2/hunter3@"])
def test_a_backends_error_shows_no_secret(s3, login):
    with pytest.raises(OSError, match="bucket") as raised:
        storage.write_whole(as_path(s3.replace("://", f"://{login}")) / "a", b"")
    assert "hunter" not in "".join(traceback.format_exception(raised.value))


def test_a_url_never_becomes_a_local_folder(tmp_path):
    assert as_path(f"file://{tmp_path}") == tmp_path
    with pytest.raises(ValueError, match='"s3:/" is a URL that has lost a slash') as raised:
        as_path(Path("s3://name:hunter2@bucket/run"))
    assert "hunter2" not in str(raised.value)
    with pytest.raises(TypeError):
        Path(as_path("s3://bucket/run"))
