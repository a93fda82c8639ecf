//! Tensors with a row stride, behind a table of addresses, and over 4 GiB. These run on any device.

use phobos_ir::Scalar::{F16, F32, U8};
use phobos_ir::device::{Code, Device, DeviceError, Launch, Memory, Region};
use phobos_ir::{Argument, Request};

pub const PRODUCT: &str = "@launch(128) @grid(1) @tensorcore @dynshared
kernel product(A: tensor<f16>[M, K] stride LDA, B: table<f16>[PAGES, 32, N], C: tensor<f32>[M, N] stride LDC) {
  var total: tile<f32>[64, 64] = 0.0
  for page in range(0, len(B)) { total += dot(A[0 :+ 64, 32 * page :+ 32], B[page, :, 0 :+ 64]) }
  C[0 :+ 64, 0 :+ 64] = total
}";

/// Tensors of different lengths, which the kernel shapes and writes.
pub const RAGGED: &str = "@launch(64) @grid(COUNT)
kernel ragged(tensors: table<f32>[COUNT], lengths: tensor<i32>[COUNT]) {
  let x = tensors[ctx.block.x] as tensor<f32>[lengths[ctx.block.x]]
  x[0 :+ 256] *= 2.0
  if ctx.thread == 7 { atomic_add(x[0], 1.0) }
}";

/// A table that lists the tensor `x`, and is asked for an entry that it lacks.
const ALIASED: &str = "@launch(128) @grid(1)
kernel aliased(x: tensor<f32>[128], rows: table<f32>[COUNT, 128], y: tensor<f32>[2, 128]) {
  rows[0, :] = f32(iota(128))
  y[0, :] = x[1 :+ 128]
  y[1, :] = rows[COUNT, :]
  rows[-COUNT, :] = 1.0
}";

/// Each way of forming an offset, past 2^32 bytes: by row, by column, and at compile time.
pub const HUGE: &str = "@launch(32) @grid(1)
kernel huge(A: tensor<u8>[M, N], B: tensor<f32>[L], fixed: tensor<u8>[5, 1073741840], out: tensor<f32>[5, 32]) {
  out[0, ctx.thread] = f32(A[M - 1, N - 32 + ctx.thread])
  out[1 :+ 1] = f32(A[M - 1 :+ 1, N - 32 :+ 32])
  out[2] = B[L - 32 :+ 32]
  out[3, ctx.thread] = B[L - 32 + ctx.thread]
  out[4] = f32(fixed[4, 1073741808 :+ 32])
}";

const HUGE_STORE: &str = "@launch(32) @grid(1) kernel store(B: tensor<f32>[L]) { B[L - 64 :+ 32] = 7.0 }";

struct Rig<'a, D: Device> {
    device: &'a D,
    stream: D::Stream,
    compile: &'a dyn Fn(&Request) -> Code,
}

impl<D: Device> Rig<'_, D> {
    fn upload(&self, bytes: impl IntoIterator<Item = u8>) -> D::Memory {
        let bytes: Vec<u8> = bytes.into_iter().collect();
        let memory = self.device.allocate(bytes.len()).unwrap();
        self.device.write(&self.stream, memory.region(), &bytes).unwrap();
        memory
    }

    fn halves(&self, values: impl Iterator<Item = f32>) -> D::Memory {
        self.upload(values.flat_map(|value| half::f16::from_f32(value).to_le_bytes()))
    }

    fn table(&self, tensors: &[D::Memory]) -> D::Memory {
        self.upload(tensors.iter().flat_map(|tensor| tensor.region().address().to_le_bytes()))
    }

    fn floats(&self, region: Region) -> Vec<f32> {
        let mut bytes = vec![0; region.bytes()];
        self.device.read(&self.stream, &mut bytes, region).unwrap();
        bytes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word)).collect()
    }

    fn run(&self, source: &str, arguments: &[Argument]) {
        let function = self.device.load(&(self.compile)(&Request::text("k.ph", source))).unwrap();
        self.device.launch(&self.stream, &Launch::new(&function, arguments, None).unwrap()).unwrap();
        self.device.synchronize(&self.stream).unwrap_or_else(|fault| panic!("{fault}"));
    }
}

pub fn check_strides_and_tables<D: Device>(device: &D, compile: &dyn Fn(&Request) -> Code) {
    let rig = Rig { device, stream: device.stream().unwrap(), compile };
    for [m, n, k, lda, ldc] in [[64, 64, 128, 136, 64], [50, 37, 101, 107, 41]] {
        let a_at = |i: usize, j: usize| if j < k { ((i * 3 + j) % 7) as f32 - 3.0 } else { f32::NAN };
        let b_at = |i: usize, j: usize| ((i * 5 + j) % 11) as f32 - 5.0;
        // The last row has no padding after it.
        let a = rig.halves((0..(m - 1) * lda + k).map(|at| a_at(at / lda, at % lda)));
        let page = |page: usize| rig.halves((0..32 * n).map(|at| b_at(32 * page + at / n, at % n)));
        let mut pages: Vec<_> = (0..4).rev().map(page).collect();
        pages.reverse();
        let (table, c) = (rig.table(&pages), rig.upload((0..m * ldc).flat_map(|_| 99f32.to_le_bytes())));
        let arguments = [
            Argument::tensor(a.region(), F16, &[m, k]).row_stride(lda),
            Argument::table(table.region(), F16, &[4, 32, n]),
            Argument::tensor(c.region(), F32, &[m, n]).row_stride(ldc),
        ];
        rig.run(PRODUCT, &arguments);
        let expected = |i, j| if j < n { (0..k).map(|k| a_at(i, k) * b_at(k, j)).sum() } else { 99.0 };
        assert_eq!(
            rig.floats(c.region()),
            (0..m * ldc).map(|at| expected(at / ldc, at % ldc)).collect::<Vec<f32>>()
        );
    }

    let (x, y) = (rig.upload([0; 512]), rig.upload([0xff; 1024]));
    let table = rig.table(std::slice::from_ref(&x));
    let (x_all, y_all) =
        (Argument::tensor(x.region(), F32, &[128]), Argument::tensor(y.region(), F32, &[2, 128]));
    rig.run(ALIASED, &[x_all, Argument::table(table.region(), F32, &[1, 128]), y_all]);
    assert_eq!(
        rig.floats(y.region()),
        Vec::from_iter((1..=256).map(|i| if i < 128 { i as f32 } else { 0.0 }))
    );

    let lengths = [3, 256, 77];
    let tensors = lengths.map(|length: i32| rig.upload((0..length).flat_map(|i| (i as f32).to_le_bytes())));
    let (table, listed) = (rig.table(&tensors), rig.upload(lengths.into_iter().flat_map(i32::to_le_bytes)));
    rig.run(
        RAGGED,
        &[
            Argument::table(table.region(), F32, &[3]),
            Argument::tensor(listed.region(), phobos_ir::Scalar::I32, &[3]),
        ],
    );
    for (tensor, length) in tensors.iter().zip(lengths) {
        assert_eq!(
            rig.floats(tensor.region()),
            (0..length).map(|i| (2 * i).max(1) as f32).collect::<Vec<_>>()
        );
    }
}

/// Gives an error only if the device cannot allocate 5 GiB, and panics on a wrong value.
pub fn check_huge_tensors<D: Device>(
    device: &D,
    compile: &dyn Fn(&Request) -> Code,
) -> Result<(), DeviceError> {
    let rig = Rig { device, stream: device.stream().unwrap(), compile };
    let shape = [5, (1 << 30) + 16];
    let bytes = shape[0] * shape[1];
    let memory = device.allocate(bytes)?;
    let (region, out) = (memory.region(), device.allocate(4 * 5 * 32).unwrap());
    let floats: Vec<f32> = (0..32).map(|i| 1.0 / (i + 3) as f32).collect();
    let tail: Vec<u8> = floats.iter().flat_map(|value| value.to_le_bytes()).collect();
    device.write(&rig.stream, region.part(bytes - 128, 128), &tail).unwrap();
    let matrix = Argument::tensor(region, U8, &shape);
    rig.run(
        HUGE,
        &[
            matrix.clone(),
            Argument::tensor(region, F32, &[bytes / 4]),
            matrix,
            Argument::tensor(out.region(), F32, &[5, 32]),
        ],
    );
    rig.run(HUGE_STORE, &[Argument::tensor(region, F32, &[bytes / 4])]);
    let last: Vec<f32> = tail[96..].iter().map(|&byte| byte.into()).collect();
    assert_eq!(rig.floats(out.region()), [&last[..], &last, &floats, &floats, &last].concat());
    assert_eq!(rig.floats(region.part(bytes - 256, 128)), [7.0; 32]);
    Ok(())
}
