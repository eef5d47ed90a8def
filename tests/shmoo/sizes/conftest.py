import pytest

from shmoo.sizes.files import read_sizes


@pytest.fixture
def read(tmp_path):
    """Read text or bytes as a file of sizes."""

    def read(content, name="sizes.txt"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_sizes(path)

    return read


@pytest.fixture
def refusal(read, tmp_path):
    """The one-line message for bad content, less the file name that it starts with."""

    def refusal(content, name="sizes.txt"):
        with pytest.raises(ValueError, match=r"\A[^\r\n]+; [^\r\n]+\Z") as caught:
            read(content, name)
        message, path = str(caught.value), str(tmp_path / name)
        assert message.startswith(path)
        return message.removeprefix(path).lstrip(",: ")

    return refusal
