import csv
import struct

import numpy as np
import pytest
from google.protobuf import descriptor_pb2, text_format
from hypothesis import given
from hypothesis import strategies as st

from caffelike import InputError
from caffelike.formats import binary, blobs, prototxt, schema
from tests.nets import PERCEPTRON
from tests.workspace import ROOT, SHARED


def described(files):
    return {file.name: (list(file.message_type), list(file.enum_type)) for file in files}


def test_the_shipped_schema_is_compiled_from_the_proto_files(tmp_path):
    pytest.importorskip("grpc_tools")
    from tools.compile_schema import compile_schema

    compile_schema(tmp_path / "fresh")
    fresh, shipped = (
        descriptor_pb2.FileDescriptorSet.FromString(path.read_bytes())
        for path in (tmp_path / "fresh", ROOT / "caffelike/formats/schema.binpb")
    )
    assert described(fresh.file) == described(shipped.file)


@pytest.mark.shared
def test_the_schema_is_caffes():
    with (SHARED / "reference/caffe-schema.tsv").open() as file:
        rows = list(csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE))[1:]
    kinds = descriptor_pb2.FieldDescriptorProto
    ours = descriptor_pb2.FileDescriptorProto()
    schema.pool.FindFileByName("caffe.proto").CopyToProto(ours)
    enums = {enum.name: enum for enum in ours.enum_type}
    found = []
    for message in ours.message_type:
        enums |= {f"{message.name}.{enum.name}": enum for enum in message.enum_type}
        for field in message.field:
            label = kinds.Label.Name(field.label).removeprefix("LABEL_").lower()
            kind = (
                field.type_name.removeprefix(".caffe.") or kinds.Type.Name(field.type)[5:].lower()
            )
            packed = "packed" * field.options.packed
            row = [field.name, str(field.number), label, kind, field.default_value, packed]
            found.append([message.name, *row])
    for name, enum in enums.items():
        found += [[name, v.name, str(v.number), "enum value", "", "", ""] for v in enum.value]
    assert sorted(found) == sorted([cell.strip('"') for cell in row[:7]] for row in rows)


@pytest.mark.parametrize(
    "saved",
    [
        PERCEPTRON.replace("\n", "\r\n").encode(),
        ("# comment\n" + PERCEPTRON).replace("\n", "\r").encode(),
        PERCEPTRON.encode("utf-8-sig"),
        ("# \u5377\u79ef\u5c42\n" + PERCEPTRON).encode("gbk"),
        (PERCEPTRON + "# \ud569\uc131\uacf1").encode("cp949"),
        PERCEPTRON.replace('"', "'").replace(" {", ":\t{").encode(),
    ],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(tmp_path, saved):
    (tmp_path / "net").write_bytes(saved)
    clean = text_format.Parse(PERCEPTRON, schema.NetParameter())
    assert prototxt.read(str(tmp_path / "net"), schema.NetParameter) == clean


def test_floats_print_as_in_caffe():
    layer = schema.LayerParameter(loss_weight=[1, 1e6, 1 / 3, 1e-8, 0.00390625])
    assert prototxt.render(layer).split()[1::2] == [
        "1",
        "1e+06",
        "0.333333343",
        "1e-08",
        "0.00390625",
    ]


@given(st.text(), st.lists(st.floats(width=32, allow_nan=False, allow_subnormal=False)))
def test_printed_text_reads_back(name, weights):
    layer = schema.LayerParameter(
        name=name, loss_weight=weights, phase="TEST", propagate_down=[True]
    )
    assert text_format.Parse(prototxt.render(layer), schema.LayerParameter()) == layer


@given(st.lists(st.integers(1, 9), max_size=5))
def test_written_blobs_are_what_protobuf_would_write(shape):
    values = np.random.RandomState(0).standard_normal(shape).astype(np.float32)
    expected = schema.BlobProto(data=values.flatten().tolist(), diff=(-values).flatten().tolist())
    if shape:
        expected.shape.dim.extend(shape)
    assert b"".join(binary.blob_chunks(values, -values)) == expected.SerializeToString()


@pytest.mark.parametrize(
    "content",
    [
        schema.BlobProto(data=[1, 2], shape={"dim": [2]}).SerializeToString(),
        schema.BlobProto(data=[1, 2], num=1, channels=1, height=1, width=2).SerializeToString(),
        schema.BlobProto(data=[7, 7], double_data=[1, 2], shape={"dim": [2]}).SerializeToString(),
        schema.PackedBlob(
            raw_data_type=2, raw_data=struct.pack("<2e", 1, 2), shape={"dim": [2]}
        ).SerializeToString(),
        # Floats one by one, each with its own tag.
        struct.pack("<BfBf", 45, 1, 45, 2)
        + schema.BlobProto(shape={"dim": [2]}).SerializeToString(),
    ],
)
def test_every_way_to_store_a_blob_is_read(content):
    stored = blobs.parse(memoryview(content))
    assert blobs.to_array(stored, (2,)).tolist() == [1, 2]
    with pytest.raises(InputError, match="its shape is"):
        blobs.to_array(stored, (2, 1))
