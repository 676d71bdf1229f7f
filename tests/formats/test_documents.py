import io
import json
import os

import pytest

from cpuwarden.core.errors import InputError
from cpuwarden.formats.documents import load_documents
from cpuwarden.formats.inputs import list_directory, read_input


def load(text):
    return load_documents(text, "f.yaml")


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("yes", True),
        ("off", False),
        ("y", True),
        ("N", False),
        ("tRUE", "tRUE"),
        ("~", None),
        ("", None),
        ("0755", 493),
        ("0o17", 15),
        ("0x1F", 31),
        ("0b11", 3),
        ("08", 8),
        ("1_000", 1000),
        ("1e3", 1000),
        ("2.0", 2),
        (".5", 0.5),
        ("1e999", "1e999"),
        ("1:30", "1:30"),
        ("2024-01-01", "2024-01-01"),
        ("=", "="),
        ("1,3", "1,3"),
        ("0-3", "0-3"),
        ("'yes'", "yes"),
        ("!!str 12", "12"),
        ("!!int '12'", 12),
        ("!!python/name:os.system x", "x"),
    ],
)
def test_scalars_mean_what_they_mean_to_kubectl(written, value):
    (document,) = load(f"key: {written}")
    assert document == {"key": value}
    assert type(document["key"]) is type(value)


def test_keys_become_text_and_the_last_one_wins():
    assert load("1: a\ny: b\nk: 1\nk: 2") == [{"1": "a", "true": "b", "k": 2}]


def test_a_merge_overrides_the_keys_above_it_but_not_those_below():
    (document,) = load("a: &a {p: 1, q: 1}\nb: &b {p: 2, r: 2}\nc: {p: 3, <<: [*a, *b], q: 3}")
    assert document["c"] == {"p": 1, "q": 3, "r": 2}


def test_empty_documents_are_left_out():
    assert load("---\n# nothing\n---\na: 1\n---\n...\n") == [{"a": 1}]


def test_json_objects_may_follow_one_another():
    assert load('{"a": 1}{"a": 2}\n{\n\t"a": "\\/"\n}\n') == [{"a": 1}, {"a": 2}, {"a": "/"}]


def test_yaml_may_start_like_json():
    assert load('{"a": 1,}\n---\nb: 2') == [{"a": 1}, {"b": 2}]


def test_files_with_byte_order_marks_may_be_joined_with_cat():
    assert load('{"a": 1}\n\ufeff{"a": 2}') == [{"a": 1}, {"a": 2}]
    assert load("a: 1\n---\n\ufeffa: 2\n") == [{"a": 1}, {"a": 2}]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a:\n\tb: 1", "f.yaml: line 2: .*not tabs"),
        ("a: 1\nb: {{ .Values.b }}", "line 2: .*template"),
        ("a: 1\n b: 2", "line 2: ' b: 2' cannot be read as YAML: .*indentation"),
        ("a: 1\nb: *gone", r"line 2: 'b: \*gone' .*undefined alias"),
        ("a: &loop [*loop]", "line 1: .*anchor"),
        ("a: 1\nb: \x1b[31m", r"line 2: 'b: \\x1b\[31m' .*control characters"),
        ("a: {<<: 3}", "merges only mappings"),
        ('{"a": 1,\n"b": [1,', "line 2: .*ends too early"),
        ('{"a": 1\n"b": 2}', "line 2: '\"b\": 2}' cannot be read as JSON"),
        ('{"a": 1}\n{"a": ' + "9" * 5000 + "}", "digits"),
        ("Router pod\n\n# note\nkind: Pod", "line 1: 'Router pod' "),
        ("$ kubectl get pod -o yaml\nkind: Pod", r"line 1: '\$ kubectl get pod -o yaml' "),
        ("\nroot@node:~# cat pod.yaml\nkind: Pod", "line 2: 'root@node:~# cat pod.yaml' "),
        ('PS C:\\Users> type a\n{"kind": "Pod"}', "line 1: 'PS C:"),
        ('// saved today\n{"kind": "Pod"}', "line 1: '// saved today' "),
        ("# caf\u00e9\nkind: Pod\nsh-5.1# \n", "line 3: 'sh-5.1#"),
        ('{"kind":"Pod"}root@n1:~# ', "line 1: .*root@n1:~#"),
        ("```yaml\nkind: Pod\n```", "line 1: '```yaml' "),
        ("a:\n\N{NO-BREAK SPACE}\N{NO-BREAK SPACE}b: 1", "line 2: .*no-break space"),
        ('{"kind":\u00a0"Pod"}\n{}', "no-break space"),
        ("{\u201ckind\u201d: \u201cPod\u201d}", "left double quotation mark"),
        ("a:\u00a01\nb: 2", "line 1: .*no-break space"),
        ("args:\n- x\nb: c: d", "line 3: 'b: c: d' "),
        ("a: 1\r b: 2\x85c: d: e", "cannot be read as YAML"),
        ("\u200bkind: Pod", "zero width space"),
        ("kind: Pod\nspec: {a: 1}\nkind: Pod\nspec: {a: 1}", "line 4: a second spec .*---"),
        ("kind: Service\nkind: Pod", "line 2: a second kind"),
    ],
    ids=lambda text: repr(text[:25]),
)
def test_errors_name_the_line_and_the_remedy(text, message):
    with pytest.raises(InputError, match=message):
        load(text)


def test_text_that_looks_pasted_stays_as_it_is_in_valid_yaml():
    note = "root@n1:~# \u201chello\u201d \u2013 there"
    assert load(f"Warning: low\nnote: |-\n  {note}\n") == [{"Warning": "low", "note": note}]


def test_a_stream_of_json_may_follow_roots_bare_prompt():
    assert load('# kubectl get pods\n{"a": 1}\n{"a": 1}\n# ') == [{"a": 1}] * 2


def test_nesting_is_accepted_up_to_the_limit():
    nested = "[" * 99 + "1" + "]" * 99
    assert load(f"a: {nested}") == load(f'{{"a": {nested}}}') == [{"a": json.loads(nested)}]
    for text in (f"a: [{nested}]", f'{{"a": [{nested}]}}'):
        with pytest.raises(InputError, match="nested more than 100"):
            load(text)


def test_aliases_cannot_nest_deeper_than_the_limit():
    chain = "".join(f"a{level + 1}: &a{level + 1} [*a{level}]\n" for level in range(200))
    with pytest.raises(InputError, match="nested more than 100"):
        load("a0: &a0 [x]\n" + chain)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-16-le"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_change_nothing(tmp_path, encoding, line_end):
    mark = "\ufeff" if encoding == "utf-16-be" else ""
    (tmp_path / "f").write_bytes(f"{mark}a: é{line_end}b: 2{line_end}".encode(encoding))
    assert read_input(tmp_path / "f") == "a: é\nb: 2\n"


@pytest.mark.parametrize("data", [b"a: 1\nb: caf\xe9", b"a: 1\0", b"\xff\xfea"])
def test_other_encodings_are_refused_by_name(tmp_path, data):
    (tmp_path / "f").write_bytes(data)
    with pytest.raises(InputError, match="save it as UTF-8"):
        read_input(tmp_path / "f")


def test_a_dash_is_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"a: 1\r\n")))
    assert read_input("-") == "a: 1\n"


def test_a_file_that_cannot_be_read_is_named(tmp_path):
    with pytest.raises(InputError, match="gone: cannot be read: No such file"):
        read_input(tmp_path / "gone")


def test_a_folder_lists_its_visible_regular_files_in_order(tmp_path):
    for name in ("b", "a/z", ".hidden", "..data/c", "a.conf"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    os.mkfifo(tmp_path / "pipe")
    assert list_directory(tmp_path) == [tmp_path / "a.conf", tmp_path / "b"]
    assert list_directory(tmp_path, recursive=True) == [tmp_path / name for name in ("a/z", "a.conf", "b")]


def test_a_closed_standard_input_is_refused(monkeypatch):
    monkeypatch.setattr("sys.stdin", None)
    with pytest.raises(InputError, match="standard input: is closed"):
        read_input("-")
