"""Where the layer types and fields that we do not support come from, and what is out of scope."""

from caffelike import hooks

_OUT_OF_SCOPE = {
    "optical flow": """
        Correlation Correlation1D FlowWarp Warp FlowAugmentation DataAugmentation ChannelNorm
        GenerateAugmentationParameters CustomData FLOWriter PFMWriter correlation_param
        flow_warp_param augmentation_param""",
    "video decoding": """
        VideoData VIDEO_DATA VideoSegmentationData VIDEO_SEGMENTATION_DATA VolumeData VOLUME_DATA
        video_data_param""",
    "dense CRF inference": """
        DenseCRF DENSE_CRF MultiStageMeanfield MULTI_STAGE_MEANFIELD dense_crf_param
        multi_stage_meanfield_param""",
}
# A name that several forks use is left out.
_FORKS = {
    "NVCaffe (NVIDIA/caffe)": """
        TRT trt_param DetectNetTransformation detectnet_groundtruth_param
        detectnet_augmentation_param CudnnDropout larc_turbo weight_decay_policy
        weight_decay_power max_weight_decay test_and_snapshot_last_epochs""",
    "Intel Caffe (intel/caffe)": """
        RegionLoss EvalDetection region_loss_param eval_detection_param
        local_lr_auto local_gw_ratio disabled_update test_offset multinode use_weight_bias""",
    "FlowNet (lmb-freiburg/flownet2)": """
        Downsample Resample resample_param coeff_schedule_param rand_permute rand_permute_seed""",
    "TSN's fork (yjxiong/caffe)": """
        richness fix_crop more_fix_crop multi_scale max_distort scale_ratios is_flow""",
    "OpenPose's training fork (CMU-Perceptual-Computing-Lab/caffe_train)": """
        CPMData cpm_transform_param""",
    "MobileNet-YOLO's training (eric612/MobileNet-YOLO)": """
        Yolov3 yolov3_param yolo_data_type yolo_data_jitter""",
    "HashNet (thuml/HashNet)": "ScaleTanH scale_tanh_param",
    "U-Net (lmb-freiburg/Unet-Segmentation)": """
        CreateDeformation ApplyDeformation ValueAugmentation ValueTransformation""",
    "SphereFace (wy1iu/sphereface)": "MarginInnerProduct margin_inner_product_param",
    "SPP-net (dsisds/caffe-SPPNet)": "SPATIAL_PYRAMID_POOLING spatial_pyramid_pooling_param",
    "a one-off fork (HoldenCaulfieldRye/caffe-1)": "PER_CLASS_ACCURACY",
    "a fork for domain adaptation": "GRADIENT_SCALER GradientScaler gradient_scaler_param",
}
hooks.UNSUPPORTED |= {
    name: wording.format(origin)
    for wording, table in (
        ("it comes from {}", _FORKS),
        ("it is for {}, which is out of scope", _OUT_OF_SCOPE),
    )
    for origin, names in table.items()
    for name in names.split()
}
