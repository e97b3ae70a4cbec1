"""Where the layer types and fields that we do not support come from."""

_NAMES = {
    "SSD (weiliu89/caffe)": """
        AnnotatedData MultiBoxLoss DetectionEvaluate VideoData annotated_data_param
        multibox_loss_param detection_evaluate_param video_data_param resize_param distort_param
        expand_param emit_constraint noise_param crop_h crop_w eval_type ap_version
        show_per_class_result plateau_winsize""",
    "NVCaffe (NVIDIA/caffe)": """
        TRT trt_param DetectNetTransformation detectnet_groundtruth_param
        detectnet_augmentation_param L1Loss CudnnDropout larc_turbo weight_decay_policy
        weight_decay_power max_weight_decay test_and_snapshot_last_epochs short_side""",
    "Intel Caffe (intel/caffe)": """
        BoxAnnotatorOHEM SmoothL1LossOHEM SoftmaxWithLossOHEM RegionLoss EvalDetection
        box_annotator_ohem_param region_loss_param eval_detection_param pre_fixed_normalizer
        PRE_FIXED local_lr_auto local_gw_ratio disabled_update test_offset multinode
        use_weight_bias""",
    "DeepLab and PSPNet (hszhao/PSPNet)": """
        ImageSegData SegAccuracy MatWrite MatRead seg_accuracy_param mat_write_param
        mat_read_param label_type scale_factors""",
    "SegNet (alexgkendall/caffe-segnet)": "DenseImageData dense_image_data_param",
    "HED (s9xie/hed)": "ImageLabelmapData",
    "SphereFace (wy1iu/sphereface)": "MarginInnerProduct margin_inner_product_param",
    "SPP-net (dsisds/caffe-SPPNet)": "SPATIAL_PYRAMID_POOLING spatial_pyramid_pooling_param",
    "a one-off fork (HoldenCaulfieldRye/caffe-1)": "PER_CLASS_ACCURACY",
    "a fork for domain adaptation": "GRADIENT_SCALER GradientScaler gradient_scaler_param",
}
ORIGINS = {name: fork for fork, names in _NAMES.items() for name in names.split()}

PLUG_IN_ADVICE = (
    "A layer type of your own can be added with the decorator caffelike.register_layer, "
    "and loaded with --plugin"
)
