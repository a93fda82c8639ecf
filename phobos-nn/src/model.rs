//! A loaded model.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use phobos_gguf::{ModelFile, Tensor, Tokenizer};

use crate::backend::{Backend, PAGE};
use crate::chat::{Chat, TEMPLATE_KEY};
use crate::engine::{Engine, Sequence};
use crate::error::{contain, require};
use crate::graph::{Graph, SegmentKind};
use crate::{DeviceInfo, Error, LoadOptions, Memory, Message, Result, Session, device, models};

/// What a model is, and what it needs under the options that it was read with.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelInfo {
    /// The name in its metadata, or else its file's.
    pub name: String,
    /// GGUF's name for it, such as `llama`.
    pub architecture: String,
    pub parameters: u64,
    pub layers: usize,
    /// The number of logits after each token.
    pub vocab_size: usize,
    /// The longest sequence that it was trained on.
    pub trained_context: usize,
    /// The most tokens in one session.
    pub context: usize,
    /// The size of its matrices, after any quantising.
    pub weight_bytes: u64,
    /// The size of the KV cache that its sessions share.
    pub kv_cache_bytes: u64,
    /// Without one, it can only continue raw prompts.
    pub has_chat_template: bool,
}

impl ModelInfo {
    /// Checks and describes a model without loading its weights or touching a device.
    pub fn read(path: impl AsRef<Path>, options: &LoadOptions) -> Result<ModelInfo> {
        contain(|| {
            options.check()?;
            let file = ModelFile::open(path)?;
            ModelInfo::new(&file, &models::build(&file)?, options)
        })
    }

    fn new(file: &ModelFile, graph: &Graph, options: &LoadOptions) -> Result<ModelInfo> {
        let file_name = || file.path().file_name().unwrap_or_default().to_string_lossy().into_owned();
        let count = |tensor: &Tensor| tensor.rows() * tensor.cols();
        let bytes =
            |weight: &Tensor| options.new_format(weight).unwrap_or(weight.format()).byte_len(count(weight));
        Ok(ModelInfo {
            name: file.optional::<&str>("general.name")?.map_or_else(file_name, String::from),
            architecture: file.architecture()?.into(),
            parameters: file.tensors().iter().map(count).sum::<usize>() as u64,
            layers: graph
                .segments
                .iter()
                .filter(|segment| matches!(segment.kind, SegmentKind::Layer(_)))
                .count(),
            vocab_size: graph.vocab_size(),
            trained_context: graph.trained_context,
            context: options.context_for(graph),
            weight_bytes: graph.weights.iter().filter_map(bytes).sum::<usize>() as u64,
            kv_cache_bytes: graph.kv_bytes(options.pages_for(graph) * PAGE),
            has_chat_template: file.optional::<&str>(TEMPLATE_KEY)?.is_some(),
        })
    }
}

/// A model, ready on its device. Clones share it, and it is freed with the last clone or session.
#[derive(Clone)]
pub struct Model(Arc<Shared>);

struct Shared {
    info: ModelInfo,
    device: DeviceInfo,
    tokenizer: Tokenizer,
    chat: Chat,
    max_rows: usize,
    engine: Mutex<Engine>,
}

impl Model {
    /// Loads a GGUF file, any shard of a split one, or a Hugging Face folder, with the default options.
    ///
    /// The files are mapped, so they must not be changed in place while the model is alive.
    pub fn load(path: impl AsRef<Path>) -> Result<Model> {
        Model::load_with(path, &LoadOptions::new())
    }

    /// [`Model::load`] with options.
    pub fn load_with(path: impl AsRef<Path>, options: &LoadOptions) -> Result<Model> {
        Model::load_on(path.as_ref(), options, |graph, pages| device::open(graph, options, pages))
    }

    pub(crate) fn load_on(
        path: &Path,
        options: &LoadOptions,
        open_backend: impl FnOnce(&Graph, usize) -> Result<(Box<dyn Backend>, DeviceInfo)>,
    ) -> Result<Model> {
        contain(|| {
            options.check()?;
            let file = ModelFile::open(path)?;
            let mut graph = models::build(&file)?;
            let info = ModelInfo::new(&file, &graph, options)?;
            if info.context > info.trained_context {
                log::warn!(
                    "the context, {}, is past the model's trained {}",
                    info.context,
                    info.trained_context
                );
            }
            let tokenizer = Tokenizer::new(&file)?;
            let chat = Chat::new(&file, &tokenizer)?;
            models::quantize(&mut graph, options)?;
            let pages = options.pages_for(&graph);
            let (backend, device) = open_backend(&graph, pages)?;
            let (max_rows, engine) = (backend.max_rows(), Mutex::new(Engine::new(backend, pages)));
            Ok(Model(Arc::new(Shared { info, device, tokenizer, chat, max_rows, engine })))
        })
    }

    /// A new, empty session.
    pub fn session(&self) -> Session {
        Session::new(self.clone(), Sequence::default())
    }

    /// What the model is.
    pub fn info(&self) -> &ModelInfo {
        &self.0.info
    }

    /// Where the model runs, and why.
    pub fn device(&self) -> &DeviceInfo {
        &self.0.device
    }

    /// What the model holds on its device now.
    pub fn memory(&self) -> Memory {
        self.engine().memory()
    }

    /// The tokens of plain text: no BOS is added, and no marker becomes a control token.
    pub fn tokenize(&self, text: &str) -> Vec<u32> {
        self.0.tokenizer.encode(text)
    }

    /// The text of `tokens`, with control tokens spelled out, and U+FFFD for a broken character.
    pub fn detokenize(&self, tokens: &[u32]) -> Result<String> {
        self.check_tokens(tokens)?;
        Ok(String::from_utf8_lossy(&self.0.tokenizer.decode(tokens)).into_owned())
    }

    /// The prompt that [`Session::chat`] would give the model for `messages`.
    pub fn chat_tokens(&self, messages: &[Message]) -> Result<Vec<u32>> {
        require(!messages.is_empty(), || "a chat needs at least one message".into())?;
        contain(|| Ok(self.with_bos(self.0.chat.tokens(&self.0.tokenizer, messages)?)))
    }

    pub(crate) fn raw_tokens(&self, text: &str) -> Result<Vec<u32>> {
        contain(|| Ok(self.with_bos(self.0.tokenizer.encode_with_control(text))))
    }

    /// Both the vocabulary and the template may ask for a BOS, and the model expects just one.
    fn with_bos(&self, mut tokens: Vec<u32>) -> Vec<u32> {
        let bos = self.0.tokenizer.bos().filter(|_| self.0.tokenizer.add_bos());
        if let Some(bos) = bos.filter(|bos| tokens.first() != Some(bos)) {
            tokens.insert(0, bos);
        }
        tokens
    }

    pub(crate) fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        let size = self.info().vocab_size;
        tokens.iter().find(|&&token| token as usize >= size).map_or(Ok(()), |token| {
            Err(Error::InvalidArgument(format!("token {token} is outside the model's vocabulary of {size}")))
        })
    }

    pub(crate) fn ends_turn(&self, token: u32) -> bool {
        self.0.tokenizer.is_end(token)
    }

    /// What a reply shows for `token`.
    pub(crate) fn visible_bytes(&self, token: u32) -> &[u8] {
        if self.0.tokenizer.is_control(token) { &[] } else { self.0.tokenizer.token_bytes(token) }
    }

    pub(crate) fn is(&self, other: &Model) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn max_rows(&self) -> usize {
        self.0.max_rows
    }

    pub(crate) fn engine(&self) -> MutexGuard<'_, Engine> {
        self.0.engine.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("info", self.info()).field("device", self.device()).finish()
    }
}
