//! Uploads through pinned memory, so that the host fills one chunk while the device reads another.

use phobos_ir::device::{Device, DeviceError, Memory, Region, Result};

const CHUNKS: usize = 3;

/// A few pinned chunks in rotation. Dropping it waits for the copies that it started.
pub struct Staging<D: Device> {
    device: D,
    chunk_bytes: usize,
    /// Pinning is slow, so a chunk is allocated when it is first needed.
    chunks: [Option<Chunk<D>>; CHUNKS],
    next: usize,
}

struct Chunk<D: Device> {
    memory: D::Pinned,
    /// Reached once the last copy has read the chunk.
    free: Option<D::Event>,
}

impl<D: Device> Staging<D> {
    /// `chunk_bytes` is the most that one [`Staging::upload`] may take.
    pub fn new(device: &D, chunk_bytes: usize) -> Self {
        Self {
            device: device.clone(),
            chunk_bytes: chunk_bytes.max(1),
            chunks: [const { None }; CHUNKS],
            next: 0,
        }
    }

    /// The most that one [`Staging::upload`] may take.
    pub fn chunk_bytes(&self) -> usize {
        self.chunk_bytes
    }

    /// Waits for a free chunk, has `fill` write all of `to`'s bytes in it, and starts their copy.
    pub fn upload(&mut self, stream: &D::Stream, to: Region, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        let bytes = to.bytes();
        if bytes > self.chunk_bytes {
            return Err(DeviceError::Failed(format!(
                "cannot upload {bytes} bytes through a chunk of {}",
                self.chunk_bytes
            )));
        }
        let chunk = match &mut self.chunks[self.next] {
            Some(chunk) => chunk,
            unused => {
                unused.insert(Chunk { memory: self.device.allocate_pinned(self.chunk_bytes)?, free: None })
            }
        };
        if let Some(free) = &chunk.free {
            self.device.wait(free)?;
        }
        fill(&mut chunk.memory[..bytes]);
        self.device.copy(stream, to, chunk.memory.region().part(0, bytes))?;
        chunk.free = Some(self.device.mark(stream)?);
        self.next = (self.next + 1) % CHUNKS;
        Ok(())
    }

    /// Starts copying bytes of any length to the start of `to`. `from` is not needed after the call.
    pub fn write(&mut self, stream: &D::Stream, to: Region, from: &[u8]) -> Result<()> {
        if from.len() > to.bytes() {
            return Err(DeviceError::Failed(format!(
                "cannot upload {} bytes to a region of {}",
                from.len(),
                to.bytes()
            )));
        }
        let step = self.chunk_bytes;
        from.chunks(step).enumerate().try_for_each(|(index, piece)| {
            self.upload(stream, to.part(index * step, piece.len()), |chunk| chunk.copy_from_slice(piece))
        })
    }
}

impl<D: Device> Drop for Staging<D> {
    fn drop(&mut self) {
        for free in self.chunks.iter().flatten().filter_map(|chunk| chunk.free.as_ref()) {
            if let Err(error) = self.device.wait(free) {
                log::debug!("an upload failed: {error}");
            }
        }
    }
}
