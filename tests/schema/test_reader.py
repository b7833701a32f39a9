import json
import math
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from shardlab.schema import reader
from shardlab.schema.errors import ShardlabError
from shardlab.schema.source import read

CLEAN = """\
description: größe 😀
inputs:
  größe: {shape: [2, 3], dtype: bf16}
  y: {shape: [2, 3], dtype: fp16}
layers:
  - op: add
    inputs: [größe, y]
"""
MERGED = CLEAN.replace("größe: {", "größe: &x {").replace("y: {shape: [2, 3],", "y: {<<: *x,")
VALUES = YAML(typ="safe").load(CLEAN)
SAVED_AS = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": "\ufeff" + CLEAN,
    "markers": f"%YAML 1.2\n---\n{CLEAN}...\n",
    "trailing marker": f"{CLEAN}---\n",
    "tabs between tokens": CLEAN.replace(": ", ":\t").replace("\n", "\t# note\n\t\n"),
    "no-break spaces": CLEAN.replace("  ", "\xa0\xa0").replace(": ", ":\xa0").replace(", ", ",\xa0"),
    "merge key": MERGED,
    "empty sections": CLEAN + "params:\ncontext:\ncases:\n",
    "whole floats": CLEAN.replace("[2, 3]", "[2.0, 3]") + "context: {device_num: 1.0}",
    "compact json": json.dumps(VALUES, separators=(",", ":")),
    "json with tabs": json.dumps(VALUES, indent="\t", ensure_ascii=False),
}


def values_of(text):
    return reader.parse(text, Path("net.yaml")).root.value


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_means_the_same_however_it_was_saved(load, form):
    assert repr(load(SAVED_AS[form])) == repr(load(CLEAN))


def test_the_examples_read_as_the_library_reads_them():
    paths = [path for path in Path(__file__).parents[1].glob("specs/*/*.yaml") if path.stem != "repeated_key"]
    assert len(paths) > 20
    for path in paths:
        text = path.read_text(encoding="utf-8")
        assert values_of(text) == YAML(typ="safe", pure=True).load(text), path


def test_scalars_follow_the_core_schema():
    found = values_of("[no, on, 2024-01-01, 1:30, 010, 0x10, 1e3, -.inf, 1_000, ~, '1', !!str 2, !!float 3]")
    expected = ["no", "on", "2024-01-01", "1:30", 10, 16, 1e3, -math.inf, 1000, None, "1", "2", 3.0]
    assert repr(found) == repr(expected)


def test_keys_stay_as_typed():
    assert list(values_of("{1: a, 1.0: b, true: c, null: d}")) == ["1", "1.0", "true", "null"]


def test_own_keys_win_over_merged_ones_and_earlier_merges_over_later():
    text = "[&a {x: 1, y: 1}, &b {y: 2, z: 2}, {x: 0, <<: [*a, *b], z: 3}]"
    assert values_of(text)[2] == {"x": 0, "y": 1, "z": 3}


def test_the_name_comes_from_a_path_of_any_script(source):
    assert source(CLEAN, "网 络.yaml").resolve().name == "网 络"


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))
ALIAS_TOWER = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(200))
REFUSED = {
    "file size": ("#" * 2**20 + "\n", "1 MiB"),
    "aliased nodes": (ALIAS_BOMB, "200,000"),
    "written nodes": ("a: [" + "0," * 250_000 + "]", "200,000"),
    "nesting": ("- " * 50_000, "nesting is 100"),
    "nesting through aliases": (ALIAS_TOWER, "nesting is 100"),
    "recursion": ("a: &a [*a]", "recursive"),
    "python tag": ("a: !!python/object/apply:os.getcwd []", "tag '!!python/object"),
    "binary tag": ("a: !!binary aGk=", "tag '!!binary'"),
    "two documents": ("a: 1\n---\nb: 2", ":3:1: a second YAML document"),
    "repeated key": ("a: 1\n'a': 2", ":2:1: repeated key 'a'"),
    "list as a key": ("[a]: 1", "a key must be a name"),
    "merged scalar": ("a: {<<: 1}", "merges a mapping"),
    "tab indent": ("a:\n\tb: 1", "indent with spaces"),
    "open bracket": ("a: [1,\n  2\n\n", ":1:4:"),
    "bare wildcard": ("pins:\n  *.fc: {}", "put quotes around"),
    "markdown": ("```yaml\na: 1\n```", "Markdown"),
    "slash comment": ('// note\n{\n"a": 1}', "comments with #"),
    "unknown version": ("%YAML 1.7\n---\na: 1", "invalid YAML"),
    "escape beyond unicode": ('a: "\\UFFFFFFFF"', "invalid YAML"),
    "control character": ("a: 1\nb: \x01", ":2:4: invalid YAML: the character U+0001"),
    "huge integer": ("a: " + "9" * 5000, "too large"),
    "latin-1": ("a: 1\nb: größe".encode("latin-1"), ":2: this is not UTF-8"),
    "utf-16": (CLEAN.encode("utf-16"), "save it as UTF-8"),
    "empty": ("# nothing\n", "this file is empty"),
    "a list": ("- op: exp", "this is a list"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_refusals_name_their_cause(refusal, fault):
    content, words = REFUSED[fault]
    message = str(refusal(content))
    assert words in message
    assert len(message) < 1000


def test_a_missing_file_and_a_folder_are_refused(tmp_path):
    for path in (tmp_path / "absent.yaml", tmp_path):
        with pytest.raises(ShardlabError, match="cannot read"):
            read(path)
