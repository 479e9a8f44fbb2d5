"""Repeats that hide behind sizes, as exporters write them."""

from tests.support.programs import END, check_body, check_kept, ints, simplified

X = "%x: float32[b, s, 8]"


def size(name, source, axis):
    """One size as a scalar, %NAME.0, and as a vector, %NAME."""
    return f"""%{name}.all = Shape({source})
               %{name}.0 = Gather(%{name}.all, int64[]{{{axis}}})
               %{name} = Unsqueeze(%{name}.0, {ints(0)}) """


def heads(name, source):
    return (
        size(f"{name}.b", source, 0)
        + size(f"{name}.s", source, 1)
        + f"%{name}.to = Concat(%{name}.b, %{name}.s, {ints(2)}, {ints(4)}, axis=0)"
        + f"%{name} = Reshape({source}, %{name}.to)"
    )


def test_one_size_read_from_different_tensors():
    check_body(
        X,
        "%y = Exp(%x)" + heads("p", "%x") + heads("q", "%y") + "return %p, %q",
        f"""%y = Exp(%x)
            %p = Reshape(%x, {ints(0, 0, 2, 4)})  %q = Reshape(%y, {ints(0, 0, 2, 4)})
            return %p, %q""",
    )


def test_one_size_in_several_spellings():
    main = simplified(f"""func @main({X}) {{
        {size("a", "%x", 1)}
        %b = Slice(%a.all, {ints(-2)}, {ints(-1)})
        %b.0 = Squeeze(%b, {ints(0)})
        %c = Unsqueeze(%b.0, {ints(0)})
        %d = Shape(%x, start=1, end=2)
        return %a, %b, %c, %d, %a.0, %b.0
    }}""").main
    assert len(set(main.results[:4])) == len(set(main.results[4:])) == 1
    assert len(main.bindings) <= 3


def test_a_run_of_sizes_beside_its_parts_settles():
    check_kept(
        X,
        f"""%all = Shape(%x)
            %b = Slice(%all, {ints(0)}, {ints(1)})  %s = Slice(%all, {ints(1)}, {ints(2)})
            %both = Slice(%all, {ints(0)}, {ints(2)})  return %b, %s, %both""",
        opset=13,
    )


def test_a_static_size_of_a_dynamic_tensor():
    check_body(
        X,
        f"""%all = Shape(%x)  %width = Slice(%all, {ints(-1)}, {ints(END)})
            %real = Cast(%width, to=1)  %root = Sqrt(%real)  %r = Div(%x, %root)  return %r""",
        "%r = Div(%x, float32[1]{2.828427})  return %r",
    )


def test_the_shape_of_a_reshape_and_the_guard_before_an_expand():
    check_body(
        f"{X}, %mask: float32[1, 1, 1]",
        f"""%all = Shape(%x)  %flat = Reshape(%all, {ints(-1)})  %rank = Shape(%flat)
            %ones = ConstantOfShape(%rank, value={ints(1)})  %minus = Mul(%ones, int64[]{{-1}})
            %free = Equal(%flat, %minus)  %to = Where(%free, %ones, %flat)
            %r = Expand(%mask, %to)  return %r""",
        "%all = Shape(%x)  %r = Expand(%mask, %all)  return %r",
    )


def test_masks_are_equal_once_their_sizes_are():
    def mask(name, source):
        return f"""{size(f"{name}.s", source, 1)}
            %{name}.row = Range(int64[]{{0}}, %{name}.s.0, int64[]{{1}})
            %{name}.column = Unsqueeze(%{name}.row, {ints(1)})
            %{name} = Less(%{name}.row, %{name}.column)"""

    body = f"%y = Exp(%x) {mask('p', '%x')} {mask('q', '%y')} return %p, %q"
    main = simplified(f"func @main({X}) {{ {body} }}").main
    assert main.results[0] is main.results[1]
    assert "Exp" not in [binding.op for binding in main.bindings]


def test_moves_to_the_same_symbolic_shape():
    check_body(
        X,
        """%y = Exp(%x)  %all = Shape(%x)
           %a = Reshape(%y, %all)  %b = Expand(%a, %all)  return %b""",
        "%y = Exp(%x)  return %y",
    )


def test_a_slice_that_gives_back_a_part_of_symbolic_size():
    check_body(
        f"{X}, %new: float32[b, t, 8]",
        size("s", "%x", 1)
        + f"""%both = Concat(%x, %new, axis=1)
              %p = Slice(%both, {ints(0)}, %s, {ints(1)})
              %q = Slice(%both, %s, {ints(END)}, {ints(1)})
              return %p, %q""",
        "return %x, %new",
    )


def test_a_constant_is_transposed_before_it_is_tiled():
    repeats = f"%b = Shape(%x, end=1)  %times = Concat(%b, {ints(1, 1)}, axis=0)"
    check_body(
        X,
        f"""{repeats}  %tiled = Tile(float32[1, 2, 3]{{1, 2, 3, 4, 5, 6}}, %times)
            %r = Transpose(%tiled, perm=(0, 2, 1))  return %r""",
        f"{repeats}  %r = Tile(float32[1, 3, 2]{{1, 4, 2, 5, 3, 6}}, %times)  return %r",
    )


def test_a_size_that_came_from_data_is_not_read_back():
    check_body(
        "%n: int64[1]",
        "%size = Abs(%n)  %zeros = ConstantOfShape(%size)  %r = Shape(%zeros)  return %r",
        "%size = Abs(%n)  return %size",
    )


def test_a_matrix_product_forces_sizes_and_a_broadcast_does_not():
    params = "%x: float32[n, n], %y: float32[m, m]"
    shapes = "%p = Shape(%x)  %q = Shape(%y)  return %r, %p, %q"
    check_kept(params, f"%r = Add(%x, %y) {shapes}")
    check_body(
        params,
        f"%r = MatMul(%x, %y) {shapes}",
        "%r = MatMul(%x, %y)  %p = Shape(%x)  return %r, %p, %p",
    )


def test_sizes_that_contradict_each_other_are_left_to_the_runtime():
    check_kept("%x: float32[2, 3], %y: float32[4, 5]", "%r = MatMul(%x, %y)  return %r")


def test_no_minus_one_where_the_tensor_may_be_empty():
    check_kept(
        "%x: float32[b, s, t]",
        """%b = Shape(%x, end=1)  %s = Shape(%x, start=1, end=2)  %t = Shape(%x, start=2)
           %flat = Mul(%s, %t)  %to = Concat(%b, %flat, axis=0)
           %r = Reshape(%x, %to, allowzero=1)  return %r""",
    )


def test_a_declared_type_is_replaced_by_the_proven_one():
    main = simplified(f"func @main({X}) {{ %y: float32[7] = Exp(%x)  return %y }}").main
    assert main.results[0].type == main.params[0].type
