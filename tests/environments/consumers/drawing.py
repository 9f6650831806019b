"""Has Optimum draw a picture with each ONNX folder: drawing.py FOLDER... Each goes to FOLDER.npy."""

import sys

import numpy as np
import torch


def picture(pipeline):
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(3)
    # The check has seen neither these sizes, nor two prompts at once.
    arguments = {"height": 24, "width": 32, "num_inference_steps": 3, "output_type": "np"}
    return pipeline(["a lighthouse", "two boats"], generator=generator, **arguments).images


if __name__ == "__main__":
    from optimum.onnxruntime import ORTDiffusionPipeline

    for folder in sys.argv[1:]:
        np.save(f"{folder}.npy", picture(ORTDiffusionPipeline.from_pretrained(folder, export=False)))
