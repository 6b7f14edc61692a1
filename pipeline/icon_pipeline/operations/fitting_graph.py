"""The front of the ONNX graph from pixels: it scales, flattens and fits an image as extraction does."""

import onnx
from onnx import compose
from PIL import ImageColor

from icon_pipeline.description import Preprocessing
from icon_pipeline.encode.pixels import PADDING


def fitting(rule: Preprocessing) -> onnx.GraphProto:
    """From `images` of any size, with one to four channels, to `square` ones, as `decode` makes them."""
    side = rule.size if rule.resize == "pad" else rule.cropped_from or rule.size
    sides = {
        "shortest": "short = ReduceMin(own) scaled = Mul(own, side) exact = Div(scaled, short) sides = Floor(exact)",
        "pad": "long = ReduceMax(own) scaled = Mul(own, side) exact = Div(scaled, long) near = Round(exact) "
        "one = Div(side, side) sides = Max(near, one)",
        "squash": "each = Div(own, own) sides = Mul(each, side)",
    }[rule.resize]
    mode = {"nearest": '"nearest", nearest_mode="round_prefer_ceil"', "bilinear": '"linear", antialias=1'}.get(
        rule.interpolation, '"cubic", antialias=1, cubic_coeff_a=-0.5'
    )
    black, white = (0.0, 255.0) if rule.black is None or rule.white is None else (rule.black, rule.white)
    floats = {"black": black, "gain": 255 / (white - black), "least": 0, "most": 255, "grey": PADDING[0]}
    floats |= {"ground": ImageColor.getrgb(rule.ground or "white")[0], "opaque": white}
    doubles = {"side": side, "size": rule.size, "two": 2}
    lists = {"first": [1], "second": [2], "third": [3], "fourth": [4], "start": [0]}
    lists["one_more"] = [0, 0, 0, 0, 0, 1, 0, 0]
    constants = [f"{name} = Constant<value_float={float(value)}>()" for name, value in floats.items()]
    constants += [f"{name} = Constant<value=double {{{value}}}>()" for name, value in doubles.items()]
    constants += [f"{name} = Constant<value_ints={values}>()" for name, values in lists.items()]
    graph = onnx.parser.parse_graph(f"""
        fitting ({"uint8" if rule.black is None else "float"}[batch, height, width, channels] images)
            => (uint8[batch, {rule.size}, {rule.size}, 3] square) {{
            {" ".join(constants)}
            values = Cast<to=1>(images)  planes = Transpose<perm=[0, 3, 1, 2]>(values)
            with_alpha = Pad(planes, one_more, opaque)
            above = Sub(with_alpha, black)  gained = Mul(above, gain)
            held = Clip(gained, least, most)  levels = Round(held)

            # For each number of channels, those that are red, green, blue and alpha.
            orders = Constant<value=int64[5, 4] {{0,0,0,0, 0,0,0,1, 0,0,0,1, 0,1,2,3, 0,1,2,3}}>()
            sizes = Shape(images)  count = Slice(sizes, third, fourth)
            row = Gather(orders, count)  order = Squeeze(row)
            rgba = Gather<axis=1>(levels, order)
            colours = Slice(rgba, start, third, first)  alpha = Slice(rgba, third, fourth, first)
            opacity = Div(alpha, most)  ink = Sub(colours, ground)  shown = Mul(ink, opacity)
            painted = Add(shown, ground)  flat = Round(painted)

            shape = Slice(sizes, first, third)  own = Cast<to=11>(shape)
            {sides}
            wanted = Cast<to=7>(sides)

            # Pillow resizes across and then down, and rounds after each. For a few shapes it goes down first.
            batch = Slice(sizes, start, first)  down = Slice(shape, start, first)  across = Slice(wanted, first, second)
            halfway = Concat<axis=0>(batch, third, down, across)
            narrow = Resize<mode={mode}, exclude_outside=1>(flat, , , halfway)
            narrow_held = Clip(narrow, least, most)  narrow_levels = Round(narrow_held)
            whole = Concat<axis=0>(batch, third, wanted)
            small = Resize<mode={mode}, exclude_outside=1>(narrow_levels, , , whole)
            small_held = Clip(small, least, most)  small_levels = Round(small_held)

            # A negative margin crops.
            spare = Sub(size, sides)  half = Div(spare, two)  before = Round(half)  after = Sub(spare, before)
            nothing = Sub(sides, sides)
            margins = Concat<axis=0>(nothing, before, nothing, after)  pads = Cast<to=7>(margins)
            fitted = Pad(small_levels, pads, grey)
            pixels = Transpose<perm=[0, 2, 3, 1]>(fitted)  square = Cast<to=2>(pixels)
        }}""")
    return compose.add_prefix_graph(graph, "fitting/", rename_inputs=False, rename_outputs=False)
