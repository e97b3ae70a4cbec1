import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

import caffelike
from caffelike.data import datum
from caffelike.data.database import all_records, open_database
from caffelike.formats.schema import AnnotatedDatum
from tests.ssd.pictures import LABEL_MAP, picture

IMAGE = picture(1, (40, 80))[0]
OBJECTS = [("green", 8, 4, 40, 20, 0), ("red", 0, 10, 80, 40, 1), ("green", 10.5, 5, 20, 30, 0)]


def xml(objects=OBJECTS, size="<size><width>80</width><height>40</height></size>"):
    text = "".join(
        f"<object><name>{name}</name><difficult>{hard}</difficult><bndbox><xmin>{a}</xmin>"
        f"<ymin>{b}</ymin><xmax>{c}</xmax><ymax>{d}</ymax></bndbox></object>\n"
        for name, a, b, c, d, hard in objects
    )
    return f"<annotation>{size}\n{text}</annotation>"


COCO = [
    {"category_id": name, "bbox": [a, b, c - a, d - b], "iscrowd": hard}
    for name, a, b, c, d, hard in OBJECTS
]
FILES = {
    "xml": xml(),
    "json": json.dumps({"image": {"height": 40, "width": 80}, "annotation": COCO}),
    "txt": "2 8 4 40 20\n1 0 10 80 40\n\n2 10.5 5 20 30",
}


def convert(project, content, *flags, kind="xml", labels=LABEL_MAP):
    cv2.imwrite("a.png", IMAGE)
    for name, text in {
        f"a.{kind}": content,
        "list.txt": f"a.png a.{kind}\n",
        "map": labels,
    }.items():
        Path(name).write_text(text, encoding="utf-8", newline="")
    settings = "--anno_type=detection", f"--label_type={kind}", "--label_map_file=map"
    return project.command("convert_annoset", *settings, *flags, ".", "list.txt", "db")


def stored():
    [(key, content)] = all_records(open_database("db"))
    assert key == b"00000000_a.png"
    return AnnotatedDatum.FromString(content)


def test_an_accent_may_be_a_character_of_its_own(project):
    convert(project, xml([("e\u0301", 8, 4, 40, 20, 0)]), labels='item { name: "\xe9" label: 7 }')
    assert stored().annotation_group[0].group_label == 7


# Boost's read_xml gives these names.
@pytest.mark.parametrize(
    ("written", "name"),
    [
        ("<name>R&D &copy; &amp;lt;&#65;&#x42;</name>", "R&D &copy; &lt;AB"),
        ("<name>red</Name><path>a&b\x01</file>", "red"),
        ("<name a='1>'b=\"&\" a='2'>r<!-- <x> -- -->e<x:y/><![CDATA[d&amp;]]></name >", "red&amp;"),
        ("<?xml version='1.0'?><!DOCTYPE a [<!ENTITY b 'c'>]><name>red</>", "red"),
    ],
)
def test_xml_as_the_forks_parser_takes_it(project, written, name):
    content = xml([("red", 8, 4, 40, 20, 0)]).replace("<name>red</name>", written)
    result = convert(project, content, labels=f'item {{ name: "{name}" label: 7 }}')
    assert result.code == 0, result.log
    [group] = stored().annotation_group
    assert (group.group_label, group.annotation[0].bbox.xmax) == (7, 0.5)


@pytest.mark.parametrize("flag", ["--encode_type=jpg", "--encode_type=png", "--noencoded"])
@pytest.mark.parametrize("force_color", ["true", "false"])
@pytest.mark.parametrize(("orientation", "is_upright"), [(6, 1), (8, 1), (3, 1), (6, 0)])
def test_boxes_lie_on_their_object_in_a_turned_photo(
    project, orientation, is_upright, force_color, flag
):
    """Some annotation tools follow the EXIF tag, and some show the pixels as they are stored."""
    pixels, tags = np.zeros((32, 64, 3), np.uint8), Image.Exif()
    pixels[:16, :16], tags[0x112] = 255, orientation
    Image.fromarray(pixels).save("a.jpg", exif=tags)
    with Image.open("a.jpg") as photo:
        shown = (ImageOps.exif_transpose(photo) if is_upright else photo).convert("L")
    size = f"<size><width>{shown.width}</width><height>{shown.height}</height></size>"
    Path("a.xml").write_text(xml([("red", *shown.getbbox(), 0)], size))
    Path("list.txt").write_text("a.jpg a.xml")
    Path("map").write_text(LABEL_MAP)
    flags = "--anno_type=detection", "--label_map_file=map", flag
    assert "\nW" not in project.command("convert_annoset", *flags, ".", "list.txt", "db").log
    project.write(
        'layer { name: "a" type: "AnnotatedData" top: "data" top: "label" data_param { source: '
        f'"db" batch_size: 1 backend: LMDB }} transform_param {{ force_color: {force_color} }} }}'
    )
    batch = caffelike.load_net("net.prototxt")()
    image, box = batch["data"][0, 0].numpy(), batch["label"][0, 0, 0, 3:7].numpy()
    left, top, right, bottom = (box * (image.shape[::-1] * 2)).round().astype(int)
    np.testing.assert_array_equal(image, shown)
    assert image[top:bottom, left:right].sum() == image.sum() == 255 * 16 * 16


@pytest.mark.parametrize("start", ["", "\ufeff"], ids=["plain", "from-windows"])
@pytest.mark.parametrize("kind", FILES)
def test_each_kind_of_file_gives_the_objects_by_class(project, kind, start):
    content = start + FILES[kind].replace("\n", "\r\n" if start else "\n")
    result = convert(project, content, "--encode_type=png", kind=kind)
    assert (result.code, "\nW" in result.log) == (0, False), result.log
    record = stored()
    assert record.datum.data == Path("a.png").read_bytes()
    assert (record.datum.height, record.datum.width, record.HasField("type")) == (40, 80, True)
    rows = [
        (group.group_label, item.instance_id, b.xmin, b.ymin, b.xmax, b.ymax, b.difficult)
        for group in record.annotation_group
        for item in group.annotation
        for b in [item.bbox]
    ]
    expected = [
        (2, 0, 0.1, 0.1, 0.5, 0.5, 0),
        (2, 1, 10.5 / 80, 0.125, 0.25, 0.75, 0),
        (1, 0, 0, 0.25, 1, 1, kind != "txt"),
    ]
    np.testing.assert_allclose(rows, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("flags", "shape"),
    [
        ("--gray --resize_height=10 --resize_width=12", (1, 10, 12)),
        ("--min_dim=60", (3, 60, 120)),
        ("--min_dim=60 --max_dim=100 --encoded", (3, 50, 100)),
    ],
)
def test_resizing_leaves_the_boxes_as_they_are(project, flags, shape):
    assert convert(project, xml(), *flags.split()).code == 0
    assert datum.decode((b"", stored().datum.SerializeToString()), "")[0].shape == shape
    assert stored().annotation_group[0].annotation[0].bbox.xmax == 0.5


@pytest.mark.parametrize(
    ("kind", "content", "message"),
    [
        ("xml", xml([("Red", 1, 1, 9, 9, 0)]), "no item 'Red'; did you mean 'red'?"),
        ("xml", xml([("red", "1,5", 1, 9, 9, 0)]), "in the bndbox of 'red' must be numbers"),
        ("xml", xml()[:-5], "cannot be read as XML"),
        ("xml", xml().replace("</object>", "", 1), "<annotation> is never closed"),
        ("xml", xml().replace("</size>", "</size></size>"), "line 5 has '</annotation>'"),
        ("xml", "<doc/>", "<doc>, not <annotation>"),
        ("json", '{"annotations": []}', 'it needs a list "annotation"'),
        ("json", '{"annotation": [{"category_id": "red", "bbox": [1]}]}', "of four numbers"),
        ("txt", "1 2 3 4 5\nred 1 2 3 4", "line 2: 'red' is not a whole number"),
        ("txt", "1 2 3 nan 5", "the corners must be numbers"),
    ],
)
def test_a_bad_annotation_stops_with_its_key_and_leaves_no_database(
    project, kind, content, message
):
    result = convert(project, content, kind=kind)
    assert result.code == 1
    assert f"record '00000000_a.png': ./a.{kind}: " in result.last_line
    assert message in result.last_line
    assert not Path("db").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (xml([("red", 9, 1, 3, 9, 0)]), "has no area"),
        (xml([("red", 9, 1, 90, 9, 0)]), "reaches past the image"),
        (xml([("red", 0.1, 0.2, 0.5, 0.6, 0)]), "in pixels, not as shares"),
        (xml(size="<size><width>90</width><height>40</height></size>"), "it states 40 x 90"),
    ],
)
def test_a_doubtful_annotation_is_named(project, content, message):
    result = convert(project, content)
    assert result.code == 0
    assert any("'00000000_a.png'" in line and message in line for line in result.log.splitlines())


def test_check_label_finds_a_name_that_comes_twice(project):
    labels = LABEL_MAP + 'item { name: "red" label: 7 }'
    assert (
        "two items are named 'red'" in convert(project, xml(), "--check_label", labels=labels).log
    )


def test_a_label_map_and_a_list_of_sizes(project):
    convert(project, xml())
    Path("names").write_text("cat,3,a cat\r\ndog,5,a dog\r\n")
    project.command("create_label_map", "--include_background", "--delimiter=,", "names", "made")
    assert " ".join(Path("made").read_text().split()) == (
        'item { name: "none_of_the_above" label: 0 display_name: "background" } '
        'item { name: "cat" label: 3 display_name: "a cat" } '
        'item { name: "dog" label: 5 display_name: "a dog" }'
    )
    project.command("get_image_size", ".", "list.txt", "sizes")
    Path("ids").write_text("a 17\n")
    project.command("get_image_size", "--name_id_file=ids", ".", "list.txt", "numbered")
    assert (Path("sizes").read_text(), Path("numbered").read_text()) == ("a 40 80\n", "17 40 80\n")


@pytest.mark.parametrize("start", ["", '<?xml version="1.0" encoding="gb2312"?>'])
def test_an_xml_file_and_its_label_map_may_be_in_another_encoding(project, start):
    Path("a.png").write_bytes(cv2.imencode(".png", IMAGE)[1])
    Path("a.xml").write_text(start + xml([("猫", 1, 1, 9, 9, 0)]), "gbk")
    Path("map").write_text('item { name: "狗" label: 1 } item { name: "猫" label: 2 }', "gbk")
    Path("list").write_text("a.png a.xml")
    flags = "--anno_type=detection", "--label_map_file=map"
    project.command("convert-annoset", *flags, ".", "list", "db")
    assert stored().annotation_group[0].group_label == 2


def test_numbers_in_json_may_be_text(project):
    items = [{"category_id": "red", "bbox": list("1199"), "iscrowd": flag} for flag in "01"]
    convert(project, json.dumps({"annotation": items}), kind="json")
    assert [x.bbox.difficult for x in stored().annotation_group[0].annotation] == [False, True]
