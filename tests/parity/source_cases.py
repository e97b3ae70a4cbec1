"""Data sources other than an LMDB of pixels, old formats, and debug_info."""

from tests.nets import (
    PERCEPTRON,
    TEST_ONLY,
    TRAIN_ONLY,
    XAVIER,
    classify,
    conv,
    data,
    dense,
    in_place,
    layer,
    pool,
)
from tests.parity.case import Case

PLAIN = "scale: 0.01 mean_value: 120"


def fed(*sources, **case):
    return Case("".join(sources) + classify("data"), **{"solver": "base_lr: 0.005"} | case)


def source(kind, block, settings, transform=None, rest=""):
    rest += "" if transform is None else f" transform_param {{ {transform} }}"
    return layer(kind, "data", "", "data label", f"{block} {{ {settings} }} {rest}")


def leveldb(name, rest):
    return source("Data", "data_param", f'source: "data/{name}" batch_size: 4', PLAIN, rest)


def listed(settings="", transform=PLAIN, name="even"):
    settings += f' source: "data/{name}.txt" root_folder: "data/images/"'
    return source("ImageData", "image_data_param", settings, transform)


def hdf5(name, settings="", rest=""):
    return source(
        "HDF5Data", "hdf5_data_param", f'source: "data/{name}.txt" {settings}', None, rest
    )


def windows(settings, transform):
    settings += ' source: "data/windows.txt" root_folder: "data/images/" batch_size: 5 scale: 0.01'
    return source("WindowData", "window_data_param", settings, transform)


SOURCES = {
    "leveldb": fed(leveldb("level_train", TRAIN_ONLY), leveldb("level_test", TEST_ONLY)),
    "encoded": fed(data("encoded", transform=f"{PLAIN} crop_size: 6 mirror: true")),
    "encoded-grey": fed(data("encoded", transform=f"{PLAIN} crop_size: 6 force_gray: true")),
    "encoded-native": fed(data("encoded_grey")),
    "encoded-colour": fed(data("encoded_grey", transform=f"{PLAIN} force_color: true")),
    "images": fed(listed("batch_size: 3", 'scale: 0.01 mean_file: "data/colour.binaryproto"')),
    "images-shuffled": fed(
        listed(
            "batch_size: 4 shuffle: true rand_skip: 5",
            f"{PLAIN} crop_size: 6 mirror: true",
            "uneven",
        )
    ),
    "images-resized": fed(
        listed("batch_size: 4 new_height: 7 new_width: 15 is_color: false", name="uneven")
    ),
    "hdf5": fed(hdf5("one_file", "batch_size: 4")),
    "hdf5-files": fed(hdf5("three_files", "batch_size: 6")),
    "hdf5-shuffled": fed(hdf5("one_file", "batch_size: 4 shuffle: true")),
    "hdf5-files-shuffled": fed(hdf5("three_files", "batch_size: 5 shuffle: true")),
    "windows": fed(windows("fg_fraction: 0.5", "crop_size: 6 mean_value: [100, 120, 140]")),
    "windows-context": fed(
        windows(
            "context_pad: 2 fg_threshold: 0.6 bg_threshold: 0.3",
            'crop_size: 8 mirror: true mean_file: "data/colour.binaryproto"',
        )
    ),
    "windows-square": fed(
        windows(
            'crop_mode: "square" cache_images: true', "crop_size: 9 mirror: true mean_value: 99"
        )
    ),
}

V1 = f"""
name: "old"
layers {{
  name: "data" type: DATA top: "data" top: "label"
  data_param {{
    source: "data/colour" backend: LMDB batch_size: 4
    scale: 0.01 mean_file: "data/colour.binaryproto" crop_size: 8 mirror: true
  }}
}}
layers {{
  name: "a" type: CONVOLUTION bottom: "data" top: "a" param: ["w", "b"]
  blobs_lr: [1, 2] weight_decay: [0.5, 0]
  convolution_param {{ num_output: 3 kernel_size: 3 {XAVIER} }}
}}
layers {{ name: "relu" type: RELU bottom: "a" top: "a" }}
layers {{
  name: "b" type: CONVOLUTION bottom: "a" top: "b" param: "w" blob_share_mode: PERMISSIVE
  convolution_param {{ num_output: 3 kernel_size: 3 {XAVIER} }}
}}
layers {{
  name: "scores" type: INNER_PRODUCT bottom: "b" top: "scores"
  inner_product_param {{ num_output: 5 {XAVIER} }}
}}
layers {{ name: "loss" type: SOFTMAX_LOSS bottom: ["scores", "label"] top: "loss" loss_weight: 2 }}
layers {{ name: "hits" type: ACCURACY bottom: ["scores", "label"] top: "hits" {TEST_ONLY} }}
"""
V0 = f"""
layers {{
  layer {{
    name: "data" type: "images" source: "data/from_root.txt" batchsize: 4 shuffle_images: true
    scale: 0.01 meanfile: "data/colour.binaryproto" cropsize: 8 mirror: true
  }}
  top: "data" top: "label"
}}
layers {{ layer {{ name: "pad" type: "padding" pad: 2 }} bottom: "data" top: "padded" }}
layers {{
  layer {{ name: "c" type: "conv" num_output: 4 kernelsize: 3 stride: 2 blobs_lr: [1, 2] {XAVIER} }}
  bottom: "padded" top: "c"
}}
layers {{ layer {{ name: "n" type: "lrn" local_size: 3 alpha: 0.5 k: 2 }} bottom: "c" top: "n" }}
layers {{ layer {{ name: "p" type: "pool" pool: AVE kernelsize: 2 }} bottom: "n" top: "p" }}
layers {{ layer {{ name: "d" type: "dropout" dropout_ratio: 0.2 }} bottom: "p" top: "p" }}
layers {{
  layer {{ name: "s" type: "innerproduct" num_output: 5 biasterm: false weight_decay: 3 {XAVIER} }}
  bottom: "p" top: "s"
}}
layers {{ layer {{ name: "loss" type: "softmax_loss" }} bottom: "s" bottom: "label" }}
"""
SHARING = (
    data()
    + conv("a", "data", 3, "kernel_size: 3 bias_term: false", 'param { name: "w" }')
    + in_place("BatchNorm", "a")
    + in_place("PReLU", "a", "prelu_param { channel_shared: true }")
    + conv("b", "a", 3, rest='param { name: "w" } param { lr_mult: 0 }')
    + pool("p", "b", "kernel_size: 2")
    + dense("h", "p")
    + in_place("Sigmoid", "h")
    + in_place("Dropout", "h")
    + classify("h")
)

FORMATS = {
    "v1": Case(V1),
    "v0": Case(V0),
    "hdf5-snapshot": Case(SHARING, 'snapshot_format: HDF5 type: "Adam" snapshot: 4'),
    "hdf5-snapshot-diff": Case(PERCEPTRON, "snapshot_format: HDF5 snapshot_diff: true"),
    "hdf5-resume": Case(SHARING, flags="-snapshot data/by_caffe/hdf5_iter_3.solverstate.h5"),
    "hdf5-weights": Case(SHARING, flags="-weights data/by_caffe/hdf5_iter_3.caffemodel.h5"),
    "debug-info": Case(SHARING, "debug_info: true iter_size: 2 max_iter: 3"),
    "debug-info-at-displays": Case(PERCEPTRON, "debug_info: true display: 2 clip_gradients: 1"),
}
ORIGINS = {"hdf5": Case(SHARING, "snapshot_format: HDF5 max_iter: 3")}
