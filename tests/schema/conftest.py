import pytest

from shardlab.schema.errors import ShardlabError
from shardlab.schema.source import parse_override, read


@pytest.fixture
def source(tmp_path):
    """Saves text or bytes as a spec file and reads it."""

    def save_and_read(content, name="net.yaml"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read(path)

    return save_and_read


@pytest.fixture
def load(source):
    def resolve(content, *flags, case=None):
        return source(content).resolve([parse_override(flag) for flag in flags], case)

    return resolve


@pytest.fixture
def refusal(load):
    def error_of(*arguments, **options):
        with pytest.raises(ShardlabError) as caught:
            load(*arguments, **options)
        return caught.value

    return error_of
