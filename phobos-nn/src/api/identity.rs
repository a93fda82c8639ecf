//! What a saved session must agree with: the model, its weights, and the layout of its cache.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use phobos_gguf::{ModelFile, Tensor, Tokenizer, Watch};
use sha2::{Digest, Sha256};
use twox_hash::XxHash3_128;

use crate::Result;

/// The bytes of each sample of a tensor. Saved sessions depend on this.
const SAMPLE: usize = 256;

/// More threads than this do not read memory faster.
const MAX_HASHING_THREADS: usize = 8;
/// Fewer bytes are hashed in a few milliseconds, and are not worth a thread.
const MIN_BYTES_PER_THREAD: usize = 64 << 20;

/// Metadata that has no effect on the cache. The vocabulary has a digest of its own.
const IDLE_KEYS: [&str; 4] = ["general.", "tokenizer.", "split.", "quantize."];

pub(crate) struct Identity {
    /// Of the tensors' names and sizes, and three samples of each, which tells most models apart at once.
    pub samples: [u8; 32],
    /// Of all else that gives the cache's bytes their meaning.
    pub layout: [u8; 32],
    /// By name.
    tensors: Vec<Tensor>,
    watch: Watch,
    /// Whether nothing else reads the tensors, so that hashing should not leave them in memory.
    releases_pages: bool,
    weights: OnceLock<[u8; 16]>,
}

impl Identity {
    pub fn new(file: &ModelFile, layout: &str, releases_pages: bool) -> Result<Identity> {
        let mut tensors = file.tensors().to_vec();
        tensors.sort_by(|a, b| a.name().cmp(b.name()));
        let mut samples = Sha256::new();
        for tensor in &tensors {
            let bytes = tensor.bytes();
            samples.update(tensor.name());
            samples.update((bytes.len() as u64).to_le_bytes());
            for start in [0, bytes.len() / 2, bytes.len().saturating_sub(SAMPLE)] {
                samples.update(&bytes[start..bytes.len().min(start + SAMPLE)]);
            }
        }
        let is_setting = |key: &str| !IDLE_KEYS.iter().any(|prefix| key.starts_with(prefix));
        let settings = Vec::from_iter(file.metadata().filter(|(key, _)| is_setting(key)));
        let (version, architecture) = (env!("CARGO_PKG_VERSION"), file.architecture()?);
        let layout = Sha256::digest(format!("{version} {layout} {architecture} {settings:?}")).into();
        Ok(Identity {
            samples: samples.finalize().into(),
            layout,
            tensors,
            watch: file.watch(),
            releases_pages,
            weights: OnceLock::new(),
        })
    }

    /// The digest of every weight. It reads the whole model, so it waits for the first save or restore.
    pub fn weights(&self) -> Result<[u8; 16]> {
        if let Some(&digest) = self.weights.get() {
            return Ok(digest);
        }
        let _guard = self.watch.guard()?;
        let digest = self.hash_weights();
        self.watch.check()?;
        Ok(*self.weights.get_or_init(|| digest))
    }

    fn hash_weights(&self) -> [u8; 16] {
        let next = AtomicUsize::new(0);
        let hash_next = || {
            let index = next.fetch_add(1, Ordering::Relaxed);
            let tensor = self.tensors.get(index)?;
            let shape = format!("{index} {} {}", tensor.format(), tensor.cols());
            let hash =
                XxHash3_128::oneshot_with_seed(XxHash3_128::oneshot(shape.as_bytes()) as u64, tensor.bytes());
            if self.releases_pages {
                tensor.release_pages();
            }
            Some(hash)
        };
        let work = || std::iter::from_fn(hash_next).fold(0, u128::wrapping_add);
        thread::scope(|scope| {
            let bytes: usize = self.tensors.iter().map(Tensor::byte_len).sum();
            let threads = 1..num_cpus::get().min(MAX_HASHING_THREADS).min(bytes / MIN_BYTES_PER_THREAD);
            let helpers =
                Vec::from_iter(threads.map_while(|_| thread::Builder::new().spawn_scoped(scope, work).ok()));
            let own = work();
            let others = helpers.into_iter().map(|helper| helper.join().expect("hashing does not panic"));
            others.fold(own, u128::wrapping_add).to_le_bytes()
        })
    }
}

/// The digest of what each token spells.
pub(crate) fn vocabulary_digest(tokenizer: &Tokenizer) -> [u8; 16] {
    let mut hasher = XxHash3_128::new();
    for bytes in (0..tokenizer.vocab_size() as u32).map(|token| tokenizer.token_bytes(token)) {
        hasher.write(&(bytes.len() as u32).to_le_bytes());
        hasher.write(bytes);
    }
    hasher.finish_128().to_le_bytes()
}
