"""Translates the description of a pass into standard ONNX operators. Only an export imports this package.

    graph      The operators, the pass's tensors, and refusals
    passes     Each kind of pass
    blocks     The modules that have products
    chain      Fusible operations
    stages     Norms, activations and the softmax
    quantize   Rounding to FP8, and weights that are kept so
    linear     A product
    attention  Heads, masks and scores
    rope       Rotary embeddings
    sequences  Where each token lies in its sequence
    conv       Convolutions, and Hyena's mixers

The native planner has checked a description by the time it gets here. Stages take and return FP32 values, and round
them where a native pass stores them.
"""
