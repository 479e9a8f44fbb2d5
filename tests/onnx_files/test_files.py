"""Reading and writing ONNX files."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

from tensorcse.errors import InputError
from tensorcse.ir.constants import Computed
from tensorcse.onnx_files import writing
from tensorcse.onnx_files.reading import from_proto, read
from tensorcse.onnx_files.tensors import all_tensors
from tensorcse.onnx_files.writing import to_proto, write
from tests.support.small_models import contents, model_of, repeating, save, weight

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9000\n"


def loaded(path):
    """As onnx itself loads it."""
    model = onnx.load(path)
    for tensor in all_tensors(model):
        tensor.ClearField("data_location")
    return model


def edit_external(path, **entries):
    model = onnx.load(path, load_external_data=False)
    tensor = model.graph.initializer[0]
    merged = {entry.key: entry.value for entry in tensor.external_data} | entries
    del tensor.external_data[:]
    for key, value in merged.items():
        if value is not None:
            tensor.external_data.add(key=key, value=value)
    path.write_bytes(model.SerializeToString())


def refusal(path):
    with pytest.raises(InputError) as caught:
        read(path)
    message = str(caught.value)
    assert message.startswith(f"{path}: ")
    assert "\n" not in message
    return message


def test_inline_weights_become_handles_and_stay_inline(tmp_path):
    model = read(save(repeating(), tmp_path / "in.onnx"))
    large, small = model.proto.graph.initializer
    assert model.payload(large).nbytes == 4096
    assert b"".join(model.payload(large).blocks(8)) == weight(32, 32).tobytes()[:8]
    assert model.payload(small) is None
    write(model, tmp_path / "out.onnx")
    assert onnx.load(tmp_path / "out.onnx") == to_proto(model) == repeating()
    assert set(contents(tmp_path)) == {"in.onnx", "out.onnx"}


def test_external_weights_move_with_the_model(tmp_path):
    original = repeating()
    original.graph.initializer.append(numpy_helper.from_array(weight(300), "odd"))
    original.graph.initializer.append(numpy_helper.from_array(weight(512, 512), "large"))
    source = save(original, tmp_path / "source" / "in.onnx", "weights.bin")
    write(read(source), out := tmp_path / "out.onnx")
    shutil.rmtree(source.parent)
    onnx.checker.check_model(out, full_check=True)
    onnxruntime.InferenceSession(out).run(None, {"x": weight(2, 32)})
    assert loaded(out) == original
    stored = {t.name: t for t in onnx.load(out, load_external_data=False).graph.initializer}
    assert stored["bias"].raw_data
    assert onnx.external_data_helper.ExternalDataInfo(stored["large"]).offset % 4096 == 0


def test_external_tensors_are_found_everywhere(tmp_path):
    def tensor(seed):
        return numpy_helper.from_array(weight(300, seed=seed), f"t{seed}")

    indices = numpy_helper.from_array(np.arange(300), "indices")
    branch = helper.make_graph([], "branch", [], [], [tensor(0)])
    constant = helper.make_node("Constant", [], ["k"], value=tensor(1))
    original = repeating()
    original.graph.node.append(helper.make_node("Any", [], ["z"], g=[branch], ts=[tensor(2)]))
    original.graph.sparse_initializer.append(helper.make_sparse_tensor(tensor(3), indices, [900]))
    original.functions.append(helper.make_function("local", "f", [], ["k"], [constant], []))
    original.functions[0].attribute_proto.append(helper.make_attribute("default", tensor(4)))

    scattered = onnx.ModelProto.FromString(original.SerializeToString())
    tensors = list(all_tensors(scattered))
    assert len(tensors) == 8
    for index, stored in enumerate(tensors):
        (tmp_path / f"{index}.bin").write_bytes(stored.raw_data)
        onnx.external_data_helper.set_external_data(stored, f"{index}.bin")
        stored.ClearField("raw_data")
    (tmp_path / "in.onnx").write_bytes(scattered.SerializeToString())

    write(read(tmp_path / "in.onnx"), tmp_path / "out.onnx")
    assert to_proto(read(tmp_path / "out.onnx")) == original


@pytest.mark.parametrize("data", [None, "weights.bin"])
def test_weights_are_never_held(tmp_path, data):
    big = model_of("g () => (float[?] y) { y = Neg(w) }", w=np.ones(8 << 20, np.float32))
    source = save(big, tmp_path / "in.onnx", data)
    tracemalloc.start()
    write(read(source), tmp_path / "out.onnx")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20


def test_an_output_past_the_protobuf_limit_goes_external(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "MAX_INLINE_BYTES", 4000)
    write(from_proto(repeating()), tmp_path / "out.onnx")
    assert set(contents(tmp_path)) == {"out.onnx", "out.onnx.data"}
    assert loaded(tmp_path / "out.onnx") == repeating()


def test_from_proto_leaves_its_argument_alone(tmp_path):
    proto = repeating()
    model = from_proto(proto)
    model.proto.graph.node[0].op_type = "Changed"
    write(model, tmp_path / "out.onnx")
    assert proto == repeating()


def test_from_proto_refuses_unloaded_external_data(tmp_path):
    proto = onnx.load(save(repeating(), tmp_path / "in.onnx", "w.bin"), load_external_data=False)
    with pytest.raises(InputError, match="'w' is not loaded"):
        from_proto(proto)


@pytest.mark.parametrize("data", [None, "weights.bin"])
def test_a_second_write_gives_the_same_files(tmp_path, data):
    source = save(repeating(), tmp_path / "in.onnx", data)
    write(read(source), tmp_path / "out.onnx")
    first = contents(tmp_path)
    write(read(source), tmp_path / "out.onnx")
    assert contents(tmp_path) == first


@pytest.mark.parametrize("source_name", ["out.onnx", "in.onnx"])
def test_a_data_file_in_use_is_never_overwritten(tmp_path, source_name):
    source = save(repeating(), tmp_path / source_name, "out.onnx.data")
    data = (tmp_path / "out.onnx.data").read_bytes()
    write(read(source), tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx.data").read_bytes() == data
    assert loaded(tmp_path / "out.onnx") == loaded(source) == repeating()


def test_an_inline_model_can_replace_itself(tmp_path):
    source = save(repeating(), tmp_path / "in.onnx")
    write(read(source), source)
    assert onnx.load(source) == repeating()


@pytest.mark.parametrize(
    ("target", "cause"),
    [("w.bin", "external data"), ("none/out.onnx", "does not exist"), (".", "a folder")],
)
def test_bad_targets(tmp_path, target, cause):
    model = read(save(repeating(), tmp_path / "in.onnx", "w.bin"))
    before = contents(tmp_path)
    with pytest.raises(InputError, match=cause):
        write(model, tmp_path / target)
    assert contents(tmp_path) == before


def test_a_pipe_is_neither_read_nor_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe.onnx")
    assert "not a regular file" in refusal(pipe)
    with pytest.raises(InputError, match="not a regular file"):
        write(from_proto(repeating()), pipe)


def test_permissions_are_ordinary_or_those_of_the_replaced_file(tmp_path):
    model = read(save(repeating(), tmp_path / "in.onnx", "w.bin"))
    (tmp_path / "plain").touch()
    (tmp_path / "torch_private.onnx").touch(0o600)
    write(model, tmp_path / "out.onnx")
    write(model, tmp_path / "torch_private.onnx")
    modes = {path.name: path.stat().st_mode & 0o777 for path in tmp_path.iterdir()}
    assert modes["out.onnx"] == modes["out.onnx.data"] == modes["plain"]
    assert modes["torch_private.onnx"] == modes["torch_private.onnx.data"] == 0o600


@pytest.mark.parametrize("external", [False, True])
def test_a_full_disk_loses_nothing(tmp_path, external):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    out = save(repeating(seed=1), tmp_path / "out.onnx", "out.onnx.data")
    before = contents(tmp_path)
    model = from_proto(repeating())
    model.payloads[0], model.external = Computed(4096, full), external
    with pytest.raises(InputError, match=r"out\.onnx: cannot be written: No space"):
        write(model, out)
    assert contents(tmp_path) == before


KILLED_WRITE = """
import os, signal, sys
from tensorcse.onnx_files import reading, writing

source, target, moment = sys.argv[1:]
model = reading.read(source)

def kill(event, arguments):
    reads_weights = event == "open" and str(arguments[0]).endswith("w.bin")
    moves_model = event == "os.rename" and str(arguments[1]) == target
    if reads_weights if moment == "writing" else moves_model:
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill)
writing.write(model, target)
"""


@pytest.mark.parametrize("moment", ["writing", "between data and model"])
def test_a_kill_leaves_the_old_output_whole(tmp_path, moment):
    source = save(repeating(), tmp_path / "in.onnx", "w.bin")
    out = save(repeating(seed=1), tmp_path / "out.onnx", "out.onnx.data")
    before = contents(tmp_path)
    killed = subprocess.run([sys.executable, "-c", KILLED_WRITE, source, out, moment])
    assert killed.returncode == -signal.SIGKILL
    assert before.items() <= contents(tmp_path).items()
    write(read(source), out)
    assert loaded(out) == repeating()


def test_an_input_that_changes_meanwhile_is_noticed(tmp_path):
    model = read(source := save(repeating(), tmp_path / "in.onnx"))
    source.write_bytes(bytes(10_000))
    with pytest.raises(InputError, match="changed while"):
        write(model, tmp_path / "out.onnx")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "No such file"),
        (b"", "is empty"),
        (repeating().SerializeToString()[:2000], "cut off"),
        (repeating().SerializeToString()[:-6], "no operator set"),
        (b"<!DOCTYPE html><html></html>", "not an ONNX model"),
        (b"PK\x03\x04" + bytes(100), "not an ONNX model"),
        (numpy_helper.from_array(weight(3)).SerializeToString(), "not an ONNX model"),
        (LFS_POINTER, "Git LFS pointer"),
    ],
    ids=["missing", "empty", "cut", "cut after the graph", "html", "zip", "tensor", "lfs"],
)
def test_bad_models(tmp_path, data, cause):
    if data is not None:
        (tmp_path / "in.onnx").write_bytes(data)
    assert cause in refusal(tmp_path / "in.onnx")


@given(st.dictionaries(st.integers(0, 150), st.integers(0, 255), min_size=1, max_size=3))
def test_a_damaged_file_is_read_as_protobuf_reads_it_or_refused(tmp_path_factory, damage):
    data = bytearray(repeating().SerializeToString())
    for index, byte in damage.items():
        data[index] = byte
    (path := tmp_path_factory.getbasetemp() / "damaged.onnx").write_bytes(data)
    try:
        model = read(path)
    except InputError:
        return
    assert to_proto(model) == onnx.ModelProto.FromString(bytes(data))


@pytest.mark.parametrize("index", [0, 1])
def test_a_tensor_of_the_wrong_size(tmp_path, index):
    model = repeating()
    model.graph.initializer[index].data_type = TensorProto.DOUBLE
    assert "type and shape call for" in refusal(save(model, tmp_path / "in.onnx"))


@pytest.mark.parametrize(
    ("data", "cause"), [(None, "No such file"), (bytes(99), "cut off"), (LFS_POINTER, "Git LFS")]
)
def test_bad_data_files(tmp_path, data, cause):
    source = save(repeating(), tmp_path / "in.onnx", "w.bin")
    (tmp_path / "w.bin").unlink()
    if data is not None:
        (tmp_path / "w.bin").write_bytes(data)
    message = refusal(source)
    assert "'w.bin'" in message
    assert cause in message


@pytest.mark.parametrize(
    "entries", [{"offset": "-1"}, {"length": "many"}, {"length": "8"}, {"location": None}]
)
def test_bad_external_entries(tmp_path, entries):
    edit_external(source := save(repeating(), tmp_path / "in.onnx", "w.bin"), **entries)
    assert "'w'" in refusal(source)


def test_offset_and_length_are_optional(tmp_path):
    edit_external(source := save(repeating(), tmp_path / "m.onnx", "w"), offset=None, length=None)
    assert to_proto(read(source)) == repeating()


@pytest.mark.parametrize("location", ["../torch_private.bin", "{}/torch_private.bin", "link.bin"])
def test_data_outside_the_folder_is_refused(tmp_path, location):
    source = save(repeating(), tmp_path / "model" / "in.onnx", "w.bin")
    (tmp_path / "torch_private.bin").write_bytes(bytes(5000))
    (source.parent / "link.bin").symlink_to(tmp_path / "torch_private.bin")
    edit_external(source, location=location.format(tmp_path))
    assert "outside the model's folder" in refusal(source)


@pytest.mark.parametrize("name", ["m.textproto", "m.JSON", "m.onnxtxt", "m.ONNX", "m"])
def test_the_extension_chooses_the_format(tmp_path, name):
    original = model_of("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    write(from_proto(original), tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(b"\x08") == (name in ("m.ONNX", "m"))
    assert read(tmp_path / name).proto.graph == original.graph


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_saved_on_windows(tmp_path, encoding):
    path = save(repeating(), tmp_path / "m.json")
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert to_proto(read(path)) == repeating()


@pytest.mark.parametrize("name", ["m.json", "m.textproto", "m.onnxtxt"])
@pytest.mark.parametrize("data", [b"[1, 2]", b'{"hidden_size": 3}', b"\xff\x00"])
def test_bad_text(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert "not an ONNX model" in refusal(tmp_path / name)


@pytest.mark.parametrize("name", ["мой 模型.onnx", "a..b.onnx", "x" * 250 + ".onnx", "\udcff.onnx"])
def test_odd_names(tmp_path, name):
    write(read(save(repeating(), tmp_path / "in.onnx", "w.bin")), tmp_path / name)
    assert loaded(tmp_path / name) == repeating()
