"""Reading PyTorch's files without PyTorch."""

import zipfile

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from tiny_rwkv import pickled, pickled_tensor, write_pth

import halfbyte
from halfbyte._formats.pth import open_tensor_file

VALUES = np.arange(12, dtype=np.float32).reshape(3, 4)


def assert_holds(path, expected):
    found = open_tensor_file(path)
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        array = found[name].read()
        assert (found[name].dtype, found[name].shape) == (values.dtype.name, values.shape)
        assert (array.dtype, array.shape, array.flags.c_contiguous) == (values.dtype, values.shape, True)
        assert array.tobytes() == values.tobytes(), name


def test_views_of_shared_storage(fixtures):
    folder = fixtures / "rwkv7/pth-views"
    assert_holds(folder / "views.pth", load_file(folder / "views.safetensors"))


def test_offsets_strides_and_types(tmp_path):
    tensors = {"a": VALUES, "b": VALUES.astype(np.float16), "c": VALUES.astype(ml_dtypes.bfloat16)}
    views = {"turned": pickled_tensor("a", VALUES.T[1:], 1, (1, 4)), "none": pickled_tensor("b", VALUES[:0])}
    path = write_pth(tmp_path / "renamed.bin", tensors, views)
    assert_holds(path, {**tensors, "turned": VALUES.T[1:], "none": VALUES[:0]})


def test_zip64_with_a_tensor_beyond_4_gib(tmp_path):
    small = write_pth(tmp_path / "small.pth", {"a": VALUES})
    with zipfile.ZipFile(small) as source, zipfile.ZipFile(tmp_path / "large.pth", "w") as archive:
        for name in source.namelist():
            with archive.open(name, "w", force_zip64=True) as entry:
                entry.write(source.read(name))
            archive.start_dir += 2**31  # Leaves a hole, which takes no space.
        assert archive.getinfo("anything/data/a").header_offset > 2**32
    assert_holds(tmp_path / "large.pth", {"a": VALUES})
    (tmp_path / "large.pth").unlink()


def test_the_content_tells_a_safetensors_file(tmp_path):
    save_file({"a": VALUES}, tmp_path / "model.pth")
    assert_holds(tmp_path / "model.pth", {"a": VALUES})


def test_a_function_in_the_pickle_is_named_and_not_called(tmp_path):
    call = b"cos\nmkdir\n" + pickled((str(tmp_path / "made"),)) + b"R"
    with pytest.raises(halfbyte.UnsupportedError, match=r"'os\.mkdir'"):
        open_tensor_file(write_pth(tmp_path / "model.pth", {"a": VALUES}, {"b": call}))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("values", "entries", "message"),
    [
        ({"a": pickled_tensor("a", VALUES, offset=1)}, {}, "'a' needs 52 bytes of a storage of 48"),
        ({"a": pickled_tensor("a", VALUES, strides=(-4, 1))}, {}, "out of range"),
        ({"a": pickled_tensor("b", VALUES)}, {}, "no entry 'data/b'"),
        ({"step": pickled(3)}, {}, "'step' is not a tensor"),
        ({"a": b"Nr\xff\xff\xff\x7f"}, {}, "memo index"),
        ({}, {"data.pkl": b"\x80\x02}(X"}, "pickle is damaged"),
        ({}, {"byteorder": b"big"}, "big-endian"),
    ],
)
def test_a_wrong_archive_is_refused(tmp_path, values, entries, message):
    with pytest.raises(halfbyte.Error, match=rf"model\.pth: .*{message}"):
        open_tensor_file(write_pth(tmp_path / "model.pth", {"a": VALUES}, values, entries))


def test_any_cut_or_changed_byte_gives_tensors_or_a_typed_error(tmp_path):
    path = write_pth(tmp_path / "model.pth", {"a": VALUES})
    whole = path.read_bytes()
    for size in range(0, len(whole), 7):
        path.write_bytes(whole[:size])
        with pytest.raises(halfbyte.CheckpointError, match=r"truncated|neither"):
            open_tensor_file(path)
    messages = []
    for index in range(len(whole)):
        path.write_bytes(whole[:index] + bytes([whole[index] ^ 0x85]) + whole[index + 1 :])
        try:
            for tensor in open_tensor_file(path).values():
                tensor.read()
        except halfbyte.Error as error:
            messages.append(str(error))
    assert len(messages) > 100
    assert not [message for message in messages if "\n" in message]
