//! The builtins that the prelude carries out, constants in memory, and the standard library.

use phobos_ir::Scalar::{self, F16, F32, F64, I8, I32, I64};

use super::case::{Case, Tensor};

/// A matrix's value at a row and column.
type Element<'a> = &'a dyn Fn(usize, usize) -> f64;

/// One block, with the whole standard library in scope.
pub fn case(name: &str, threads: u32, parameters: &str, body: &str) -> Case {
    let imports = ["math", "norms", "quantize", "rope", "softmax", "top_k"]
        .map(|it| format!("import \"std/{it}.ph\"\n"));
    let mut case = Case::new(
        name,
        &format!("{}@launch({threads}) @grid(1) kernel k({parameters}) {{\n{body}\n}}", imports.concat()),
    );
    case.name = format!("{name}: {body:.300}");
    case
}

/// A tensor of one axis.
pub fn list(element: Scalar, values: impl IntoIterator<Item = f64>) -> Tensor {
    let values = Vec::from_iter(values);
    Tensor { element, shape: vec![values.len()], values }
}

/// `Y = expression`, of a tile `x` that covers `X`.
fn mapping(x: &Tensor, tile: [usize; 2], expression: &str, y: Tensor) -> Case {
    let parameters = format!("X: tensor<{}>[M, N], Y: tensor<{}>[_, _]", x.element, y.element);
    let window = format!("0 :+ {}, 0 :+ {}", tile[0], tile[1]);
    case("mapping", 96, &parameters, &format!("var x = X[{window}]; Y[{window}] = {expression}"))
        .input(x)
        .output(y)
}

fn each(x: &Tensor, change: impl Fn(f64) -> f64) -> Tensor {
    Tensor { values: x.values.iter().map(|&value| change(value)).collect(), ..x.clone() }
}

pub fn scans() -> Vec<Case> {
    let down = |(element, [rows, columns]): (Scalar, [usize; 2])| {
        let x = Tensor::random(element, &[rows, columns], 1);
        let y = Tensor::matrix(element, rows, columns, |i, j| (0..=i).map(|i| x.at(i, j)).sum());
        mapping(&x, [rows, columns], "cumsum(x)", y)
    };
    let shapes =
        [(F32, [100, 3]), (I32, [5, 200]), (F16, [64, 32]), (F64, [33, 1]), (I64, [1, 7]), (F32, [4, 96])];
    let mut cases = Vec::from(shapes.map(down));

    let x = Tensor::random(F32, &[3, 96], 2);
    let across = |width: usize| Tensor::matrix(F32, 3, 96, |i, j| x.row(i)[j - j % width..=j].iter().sum());
    cases.push(mapping(&x, [4, 128], "cumsum(x, 1)", across(96)));
    for (width, statement) in [
        (96, "Y[i, :] = cumsum(X[i, :])"),
        (96, "Y[i, ctx.thread] = cumsum<over ctx.thread>(X[i, ctx.thread])"),
        (32, "Y[i, ctx.thread] = cumsum<over ctx.lane>(X[i, ctx.thread])"),
        (4, "if ctx.thread < 24 { Y[i, 4 * ctx.thread :+ 4] = cumsum(X[i, 4 * ctx.thread :+ 4]) }"),
    ] {
        let body = format!("for i in range(0, 3) {{ {statement} }}");
        cases.push(
            case("scan", 96, "X: tensor<f32>[3, 96], Y: tensor<f32>[3, 96]", &body)
                .input(&x)
                .output(across(width)),
        );
    }
    cases
}

pub fn gathers() -> Vec<Case> {
    let (source, at) = (Tensor::random(F16, &[6, 7], 1), Tensor::random(I32, &[9, 20], 2));
    let read = |i: f64, j: f64| {
        if (0.0..6.0).contains(&i) && (0.0..7.0).contains(&j) {
            source.at(i as usize, j as usize)
        } else {
            0.0
        }
    };
    let expressions: [(&str, Element); 6] = [
        ("gather(X[2], I)", &|i, j| read(2.0, at.at(i, j))),
        ("gather(X[2, 3 :+ 8], I)", &|i, j| {
            if at.at(i, j) < 0.0 { 0.0 } else { read(2.0, 3.0 + at.at(i, j)) }
        }),
        ("gather(X[M, 0 :+ 8], I)", &|_, _| 0.0),
        ("gather(X, I[:, 0 :+ 1], iota(1, 20, 1))", &|i, j| read(at.at(i, 0), j as f64)),
        ("gather(-X[0 :+ 8, 0 :+ 8], iota(9, 1, 0), i8(I))", &|i, j| -read(i as f64, at.at(i, j))),
        ("f16(gather(SQUARES, I))", &|i, j| {
            if (0.0..5.0).contains(&at.at(i, j)) { at.at(i, j).powi(2) } else { 0.0 }
        }),
    ];
    let gathering = |(expression, expected): (&str, Element)| {
        let parameters = "X: tensor<f16>[M, N], I: tensor<i32>[9, 20], Y: tensor<f16>[9, 20]";
        let body = format!("const SQUARES: tensor<u8>[5] = [0, 1, 4, 9, 16]; Y[:, :] = {expression}");
        case("gather", 64, parameters, &body)
            .input(&source)
            .input(&at)
            .output(Tensor::matrix(F16, 9, 20, expected))
    };
    expressions.map(gathering).into()
}

/// A codebook of 16 KiB, as the text of a list, with its entries.
pub fn codebook() -> (String, Vec<[i32; 8]>) {
    let entries: Vec<[i32; 8]> =
        (0..2048).map(|i| std::array::from_fn(|j| (i * 31 + j as i32 * 7) % 255 - 127)).collect();
    (format!("{entries:?}"), entries)
}

pub fn constants() -> Vec<Case> {
    let (text, entries) = codebook();
    let at = Tensor::matrix(I32, 1, 64, |_, i| (i * i * 5 % 2048) as f64).reshaped(&[64]);
    let looked_up = Tensor::matrix(I32, 64, 8, |i, j| entries[at.values[i] as usize][j].into());
    let typed = format!("const BOOK: tensor<i8>[2048, 8] = {text}");
    let uses = [
        (&typed, "Y[i] = i32(load(BOOK[X[i]]))"),
        (&typed, "var held = BOOK[:, :]; Y[i] = i32(held[X[i], :])"),
        (&format!("const BOOK = {text}"), "for<unroll> j in range(0, 8) { Y[i, j] = BOOK[X[i], j] }"),
    ];
    let using = |(book, statement): (&String, &str)| {
        let body = format!("{book}\nlet i = ctx.thread; {statement}");
        case("constants", 64, "X: tensor<i32>[64], Y: tensor<i32>[64, 8]", &body)
            .input(&at)
            .output(looked_up.clone())
    };
    uses.map(using).into()
}

/// A scalar subscript outside the tensor masks the whole tile.
pub fn masked_subscripts() -> Vec<Case> {
    let x = Tensor::random(F32, &[2, 3, 16], 1);
    let masking = |[plane, row]: [i32; 2]| {
        let (has_plane, has_row) = ((0..2).contains(&plane), (0..3).contains(&row));
        let first = (plane * 3) as usize;
        let read = |i, j| match i {
            0 if has_plane && has_row => x.at(first + row as usize, j),
            1.. if has_plane => x.at(first + i - 1, j),
            _ => 0.0,
        };
        let written = |i, j| if has_plane && has_row && i == first + row as usize { 5.0 } else { x.at(i, j) };
        let body = "Y[0] = X[plane, row, 0 :+ 16]; Y[1 :+ 3] = X[plane][:, :]; X[plane, row, :] = 5.0";
        case("masks", 64, "X: tensor<f32>[P, 3, 16], Y: tensor<f32>[4, 16], plane: i32, row: i32", body)
            .updated(&x, Tensor::matrix(F32, 6, 16, written).reshaped(&[2, 3, 16]))
            .output(Tensor::matrix(F32, 4, 16, read))
            .scalar(plane)
            .scalar(row)
    };
    [[1, 2], [0, 3], [1, -1], [2, 0], [-1, 4]].map(masking).into()
}

pub fn doubles() -> Vec<Case> {
    // None of these is an `f32`.
    let x = each(&Tensor::random(F64, &[4, 40], 1), |x| (x + 1.125) * 1e9 + x * 4.0 + 0.5);
    type Function = fn(f64) -> f64;
    let functions: [(&str, Function); 6] = [
        ("floor(x)", f64::floor),
        ("ceil(x)", f64::ceil),
        ("round(x)", f64::round_ties_even),
        ("sqrt(x)", f64::sqrt),
        ("rsqrt(x)", |x| 1.0 / x.sqrt()),
        ("f64(i32(floor(reciprocal(x) * -1e12)))", |x| (1.0 / x * -1e12).floor()),
    ];
    functions.map(|(text, function)| mapping(&x, [4, 40], text, each(&x, function))).into()
}

pub fn standard_library() -> Vec<Case> {
    let (rows, columns, tile) = (5, 27, [8, 32]);
    let x = each(&Tensor::random(F32, &[rows, columns], 3), |x| 4.0 * x);
    let matrix = |element, at: Element| Tensor::matrix(element, rows, columns, at);
    let mean =
        |i: usize, of: &dyn Fn(f64) -> f64| x.row(i).iter().map(|&x| of(x)).sum::<f64>() / columns as f64;
    let softmax = matrix(F32, &|i, j| x.at(i, j).exp() / mean(i, &f64::exp) / columns as f64);
    let centred = |i: usize, x: f64| x - mean(i, &|x| x);
    let padded = "where(iota(8, 32, 1) < N, x, -INFINITY)";
    let gelu =
        |x: f64| 0.5 * x * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3))).tanh());
    let angle = |i: usize, j: usize| (20 * i) as f64 * 1e4f64.powf(-(j as f64) / 32.0);
    let rotated = "rope(x, x * 0.5, 20 * iota(8, 1, 0), 10000.0)";
    let ranked = |i: usize| {
        let mut order: Vec<usize> = (0..columns).collect();
        order.sort_by(|&a, &b| x.at(i, b).total_cmp(&x.at(i, a)));
        order
    };
    // No code of these is near a tie, and one row is all zeros.
    let odd = matrix(F32, &|i, j| {
        if i == 0 {
            0.0
        } else if j == 0 {
            4.0 * i as f64
        } else {
            x.at(i, j).clamp(-1.5, 1.5) * i as f64
        }
    });
    let code = |i: usize, j: usize| if i == 0 { 0.0 } else { (odd.at(i, j) / odd.at(i, 0) * 127.0).round() };
    let online = "var state = online_softmax(8)
        var weighted: tile<f32>[8, 1] = 0.0
        for left in range(0, 40, 8) {
          let x = X[0 :+ 8, left :+ 8]
          let piece = absorb_scores(state, where(left + iota(8, 8, 1) < N, x, -INFINITY))
          weighted = weighted * piece.shrink + rowsum(piece.weights * x)
        }
        Y[0 :+ 8, 0 :+ 1] = weighted / state.total";
    let expected =
        Tensor::matrix(F32, rows, 1, |i, _| (0..columns).map(|j| softmax.at(i, j) * x.at(i, j)).sum());

    // The chip's approximations are within 2^-21 of results below 8; a rotation adds the rounding of 80 radians.
    let (close, turned) = (4e-6, 1e-4);
    vec![
        mapping(&x, tile, "silu(x)", each(&x, |x| x / (1.0 + (-x).exp()))).within(close),
        mapping(&x, tile, "gelu(x)", each(&x, gelu)).within(close),
        mapping(&x, tile, "softplus(x * 40.0) / 40.0", each(&x, |x| (40.0 * x).exp().ln_1p() / 40.0))
            .within(close),
        mapping(&x, tile, "relu(x) + clamp(x, -1.0, 2.0)", each(&x, |x| x.max(0.0) + x.clamp(-1.0, 2.0))),
        mapping(&x, tile, &format!("softmax({padded})"), softmax.clone()).within(close),
        case("online", 64, "X: tensor<f32>[M, N], Y: tensor<f32>[M, 1]", online)
            .input(&x)
            .output(expected)
            .within(close),
        mapping(
            &x,
            tile,
            "rms_norm(x, N, 0.5)",
            matrix(F32, &|i, j| x.at(i, j) / (mean(i, &|x| x * x) + 0.5).sqrt()),
        )
        .within(close),
        mapping(
            &x,
            tile,
            "layer_norm(x, N, 0.5)",
            matrix(F32, &|i, j| centred(i, x.at(i, j)) / (mean(i, &|x| centred(i, x).powi(2)) + 0.5).sqrt()),
        )
        .within(close),
        mapping(
            &x,
            tile,
            &format!("{rotated}.first"),
            matrix(F32, &|i, j| x.at(i, j) * (angle(i, j).cos() - 0.5 * angle(i, j).sin())),
        )
        .within(turned),
        mapping(
            &x,
            tile,
            &format!("{rotated}.second"),
            matrix(F32, &|i, j| x.at(i, j) * (angle(i, j).sin() + 0.5 * angle(i, j).cos())),
        )
        .within(turned),
        mapping(&x, tile, &format!("top_k({padded}, 32).columns"), matrix(I32, &|i, j| ranked(i)[j] as f64)),
        mapping(&x, tile, &format!("top_k({padded}, 32).values"), matrix(F32, &|i, j| x.at(i, ranked(i)[j]))),
        mapping(&odd, tile, "quantize_rows(x).codes", matrix(I8, &code)),
        mapping(
            &odd,
            tile,
            "dequantize(quantize_rows(x))",
            matrix(F32, &|i, j| code(i, j) * odd.at(i, 0) / 127.0),
        )
        .within(close),
        mapping(&x, tile, "dequantize(quantize(x))", x.clone()).within(4.0 / 254.0 + close),
    ]
}
