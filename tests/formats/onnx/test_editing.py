"""The graph editor, on control flow that the test models' exports don't have."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from weightsmith.formats.onnx.editing import StatefulEdit

SCANS = """
<ir_version: 8, opset_import: ["": 18]>
main (int64 rounds, bool go, float[1] x) => (float[1] last, float[?, 1] all) {
    last, all = Loop (rounds, go, x) <
        body = step (int64 i, bool on, float[1] y) => (bool still, float[1] next, float[1] kept) {
            still = Identity (on)
            next = Add (y, y)
            kept = Neg (next)
        }
    >
}
"""


class CountSums(StatefulEdit):
    def visit(self, node, state):
        if node.op_type != "Add":
            return state
        return self.editor.op("Add", state, self.editor.literal(1, np.int64))


def test_the_state_goes_through_a_loop_that_has_scan_outputs():
    model = ir.from_proto(onnx.parser.parse_model(SCANS))
    CountSums(model.graph, np.array(0, np.int64)).apply()
    session = onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString())
    outputs = session.run(None, {"rounds": np.array(3), "go": np.array(True), "x": np.ones(1, np.float32)})
    assert [port.name for port in session.get_outputs()][:2] == ["last", "all"]
    assert [output.tolist() for output in outputs] == [[8], [[-2], [-4], [-8]], 3]
