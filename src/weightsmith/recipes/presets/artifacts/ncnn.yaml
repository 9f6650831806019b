ncnn: {format: ncnn}
