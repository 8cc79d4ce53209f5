"""A detector exports as one file, with its resizing and its post-processing."""

import onnxruntime
import pytest
import torch
from torch import nn

import graphtap

torchvision = pytest.importorskip("torchvision")
pytestmark = pytest.mark.slow


def faster_rcnn():
    """With a small backbone, and random weights."""
    backbone = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Conv2d(8, 8, 4, 4))
    backbone.out_channels = 8
    detection = torchvision.models.detection
    return detection.FasterRCNN(
        backbone,
        num_classes=3,
        min_size=96,
        max_size=160,
        rpn_anchor_generator=detection.anchor_utils.AnchorGenerator([(16, 32)], [(0.5, 1.0)]),
        box_roi_pool=torchvision.ops.MultiScaleRoIAlign(["0"], 3, 2),
        rpn_pre_nms_top_n_test=50,
        rpn_post_nms_top_n_test=20,
    ).eval()


@pytest.mark.filterwarnings("ignore:.*The other path is not in the file")
@torch.no_grad()
def test_faster_rcnn_is_right_on_other_images(tmp_path):
    model, path = faster_rcnn(), tmp_path / "m.onnx"
    dynamic = {"images.0": [None, "height", "width"]}
    graphtap.capture(model, ([torch.rand(3, 100, 120)],), dynamic=dynamic).save(path)
    session, counts = onnxruntime.InferenceSession(path), set()
    for size in [(100, 120), (80, 70), (150, 200), (60, 300)]:
        image = torch.rand(3, *size)
        got = [torch.tensor(each) for each in session.run(None, {"images.0": image.numpy()})]
        torch.testing.assert_close(got, list(model([image])[0].values()), rtol=1e-3, atol=1e-3)
        counts.add(len(got[0]))
    assert len(counts) > 1
