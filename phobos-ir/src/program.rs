//! Gathers a kernel's files and settings, and takes them to thread IR.

mod recording;

use std::collections::{BTreeMap, HashMap};
use std::fmt::Write;
use std::io::Read;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

pub use self::recording::Recording;
use crate::syntax::{self, ast};
use crate::trace::{Lines, Stage, Trace};
use crate::{Chip, CompileError, Diagnostic, Sources, elaborate, ir, passes};

/// Of all of a program's files together.
const MAX_SOURCE_BYTES: usize = 2 << 20;
const MAX_FILES: usize = 1024;
/// Room for the deepest nesting that the parser and the elaborator allow. Untouched pages cost nothing.
const STACK_BYTES: usize = 64 << 20;

/// Every file sees the items of this one.
const PRELUDE: &str = "std/prelude.ph";
pub(crate) const STANDARD_LIBRARY: &[(&str, &str)] = &[
    (PRELUDE, include_str!("../std/prelude.ph")),
    ("std/math.ph", include_str!("../std/math.ph")),
    ("std/norms.ph", include_str!("../std/norms.ph")),
    ("std/quantize.ph", include_str!("../std/quantize.ph")),
    ("std/rope.ph", include_str!("../std/rope.ph")),
    ("std/softmax.ph", include_str!("../std/softmax.ph")),
    ("std/top_k.ph", include_str!("../std/top_k.ph")),
];

/// What to compile: a `.ph` file, which of its kernels, and the settings of its constants.
#[derive(Clone, Debug)]
pub struct Request {
    root: PathBuf,
    files: HashMap<PathBuf, Arc<str>>,
    kernel: Option<String>,
    settings: BTreeMap<String, String>,
    switches: ir::Switches,
    stages: Vec<Request>,
}

impl Request {
    /// Source in a file. An import is relative to the file that has it.
    pub fn file(path: impl Into<PathBuf>) -> Self {
        Self {
            root: path.into(),
            files: HashMap::new(),
            kernel: None,
            settings: BTreeMap::new(),
            switches: ir::Switches::default(),
            stages: Vec::new(),
        }
    }

    /// Source in memory, which errors call `name` and which imports as a file of that name would.
    pub fn text(name: &str, source: &str) -> Self {
        Self::file(name).with_file(name, source)
    }

    /// Supplies the text of an imported file, in place of reading it from disk.
    pub fn with_file(mut self, name: &str, source: &str) -> Self {
        self.files.insert(simplified(Path::new(name)), source.into());
        self
    }

    /// Chooses a kernel, which a file with several needs.
    pub fn kernel(mut self, name: &str) -> Self {
        self.kernel = Some(name.to_owned());
        self
    }

    /// Sets a `param` or an `@autotune` constant to a number, a `bool`, a type or the path of a `.ph` file.
    pub fn set(mut self, name: &str, value: impl ToString) -> Self {
        self.settings.insert(name.to_owned(), value.to_string().trim().to_owned());
        self
    }

    /// Whether the PTX names the source line of each instruction, for profilers. The default is false.
    pub fn line_info(mut self, wanted: bool) -> Self {
        self.switches.line_info = wanted;
        self
    }

    /// The kernel's file and all that it imports, as errors name them. It reads and parses them.
    pub fn source_files(&self) -> Result<Vec<PathBuf>, CompileError> {
        Ok(self.load()?.sources.files().map(|(name, _)| name.into()).collect())
    }

    #[doc(hidden)]
    pub fn switches(self, switches: ir::Switches) -> Self {
        Self { switches, ..self }
    }

    /// The kernels that this one's `run_stage` runs, by number. Their code becomes part of it.
    #[doc(hidden)]
    pub fn stages(self, stages: impl IntoIterator<Item = Request>) -> Self {
        let as_stage = |stage: Request| stage.switches(ir::Switches { stage: true, ..Default::default() });
        Self { stages: stages.into_iter().map(as_stage).collect(), ..self }
    }

    /// Reads and parses the file and all that it imports.
    #[doc(hidden)]
    pub fn load(&self) -> Result<Program, CompileError> {
        on_own_stack(|| Loader { request: self, sources: Sources::default(), paths: Vec::new() }.load())
    }

    #[doc(hidden)]
    pub fn lower(&self, chip: Chip) -> Result<ir::Kernel, CompileError> {
        self.load()?.lower(chip)
    }
}

/// The value that a request gives a constant.
#[derive(Debug)]
pub(crate) enum Setting {
    Int(i128),
    Float(f64),
    Bool(bool),
    Type(ir::Scalar),
    Module(usize),
}

/// A parsed file. Its number is its place in [`Program::modules`] and in the [`Sources`].
#[derive(Debug)]
pub(crate) struct Module {
    pub file: ast::File,
    /// The module that each of the file's imports names.
    pub imports: Vec<usize>,
    /// The place of each item in the file, by name.
    pub items: HashMap<String, usize>,
    /// Whether it is a file of the standard library.
    pub standard: bool,
}

/// A request with its files parsed.
#[derive(Debug)]
pub struct Program {
    pub(crate) sources: Arc<Sources>,
    /// The root comes first.
    pub(crate) modules: Vec<Module>,
    pub(crate) prelude: usize,
    pub(crate) settings: BTreeMap<String, Setting>,
    pub(crate) switches: ir::Switches,
    pub(crate) stages: Vec<Program>,
    kernel: usize,
}

impl Program {
    /// Everything that the compiled kernel depends on, but for the chip and the compiler.
    pub fn identity(&self) -> String {
        let mut identity = format!("{} {:?} {:?}\n", self.kernel, self.settings, self.switches);
        for ((name, text), module) in self.sources.files().zip(&self.modules) {
            // A checkout with CRLF line ends must find the kernels that another one cached.
            let text = text.replace("\r\n", "\n");
            identity.extend(self.switches.line_info.then_some(name));
            _ = write!(identity, "{:?} {}\n{text}", module.imports, text.len());
        }
        for stage in self.stages.iter().map(Program::identity) {
            _ = write!(identity, "stage {}\n{stage}", stage.len());
        }
        identity
    }

    /// Every combination of the `@autotune` constants that are not set, the default first.
    pub fn configurations(&self, chip: Chip) -> Result<Vec<elaborate::Configuration>, CompileError> {
        on_own_stack(|| {
            elaborate::configurations(self, &self.modules[0].file.kernels[self.kernel], chip)
                .map_err(|diagnostic| self.sources.render(&diagnostic))
        })
    }

    /// Checks the kernel and takes it to final thread IR.
    pub fn lower(&self, chip: Chip) -> Result<ir::Kernel, CompileError> {
        on_own_stack(|| {
            let lowered = elaborate::kernel(self, &self.modules[0].file.kernels[self.kernel], chip)
                .and_then(|mut kernel| passes::run(&mut kernel, chip).map(|()| kernel));
            let kernel = lowered.map_err(|diagnostic| self.sources.render(&diagnostic))?;
            if self.stages.is_empty() {
                return Ok(kernel);
            }
            let stages = self.stages.iter().map(|stage| stage.lower(chip)).collect::<Result<Vec<_>, _>>()?;
            passes::fusion::fuse(&kernel, &stages)
        })
    }

    /// As [`Program::lower`] for a kernel with no stages, and lists every form that it takes on the way.
    pub fn trace(&self, chip: Chip) -> Result<(ir::Kernel, Trace), CompileError> {
        on_own_stack(|| {
            let (source, lines) = (&self.modules[0].file.kernels[self.kernel], Lines::new(&self.sources));
            let own_items = self.modules.iter().filter(|it| !it.standard).flat_map(|it| &it.file.items);
            let mut trace = Trace::new(&self.sources, &lines);
            trace.push(Stage::of_syntax(syntax::outline(own_items, source), &lines));
            let watch = |name, kernel: &ir::Kernel| trace.push(Stage::of_ir(name, kernel, &lines));
            let lowered = elaborate::kernel(self, source, chip)
                .and_then(|mut kernel| passes::run_watched(&mut kernel, chip, watch).map(|()| kernel));
            Ok((lowered.map_err(|diagnostic| self.sources.render(&diagnostic))?, trace))
        })
    }
}

/// Runs recursive work on a thread with room for it, whatever the caller's stack, and keeps a bug in
/// the compiler from unwinding into the caller.
fn on_own_stack<T: Send>(work: impl FnOnce() -> Result<T, CompileError> + Send) -> Result<T, CompileError> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name("phobos-compile".into()).stack_size(STACK_BYTES);
        let running = thread
            .spawn_scoped(scope, work)
            .map_err(|cause| CompileError(format!("cannot start the compiler's thread: {cause}")))?;
        running
            .join()
            .unwrap_or_else(|_| Err(CompileError("the compiler failed; this is a bug in Phobos".into())))
    })
}

/// The path without its `.` and `name/..` steps, so that two routes to a file give one module.
fn simplified(path: &Path) -> PathBuf {
    let mut simple = PathBuf::new();
    for part in path.components() {
        match (part, simple.components().next_back()) {
            (Component::CurDir, _) => {}
            (Component::ParentDir, Some(Component::Normal(_))) => _ = simple.pop(),
            _ => simple.push(part),
        }
    }
    simple
}

struct Loader<'a> {
    request: &'a Request,
    sources: Sources,
    paths: Vec<PathBuf>,
}

impl Loader<'_> {
    fn load(mut self) -> Result<Program, CompileError> {
        let root = &self.request.root;
        self.add(root.clone()).map_err(CompileError)?;
        let prelude = self.add(PRELUDE.into()).map_err(CompileError)?;
        let mut settings = BTreeMap::new();
        for (name, text) in &self.request.settings {
            let refuse = |cause| CompileError(format!("{}: cannot set {name}: {cause}", root.display()));
            settings.insert(name.clone(), self.setting(text).map_err(refuse)?);
        }
        let mut modules = Vec::new();
        while modules.len() < self.paths.len() {
            modules.push(self.parse(modules.len()).map_err(|diagnostic| self.sources.render(&diagnostic))?);
        }
        let refuse = |cause| CompileError(format!("{}: {cause}", root.display()));
        let kernel = self.choose_kernel(&modules[0].file.kernels).map_err(refuse)?;
        check_settings(&settings, &modules, kernel).map_err(refuse)?;
        Ok(Program {
            sources: Arc::new(self.sources),
            modules,
            prelude,
            settings,
            switches: self.request.switches,
            stages: self.request.stages.iter().map(Request::load).collect::<Result<_, _>>()?,
            kernel,
        })
    }

    /// Reads a file unless it has been read, and returns its number.
    fn add(&mut self, path: PathBuf) -> Result<usize, String> {
        let simple = simplified(&path);
        if let Some(known) = self.paths.iter().position(|other| simplified(other) == simple) {
            return Ok(known);
        }
        let refuse = |cause: String| format!("cannot read {}: {cause}", path.display());
        if self.paths.len() == MAX_FILES {
            return Err(refuse(format!("a program may have {MAX_FILES} files")));
        }
        let standard =
            STANDARD_LIBRARY.iter().find(|(name, _)| Path::new(name) == simple).map(|(_, text)| *text);
        let mut text = String::new();
        match standard.or(self.request.files.get(&simple).map(|text| &**text)) {
            Some(supplied) => text.push_str(supplied),
            None => {
                std::fs::File::open(&path)
                    .and_then(|file| file.take(MAX_SOURCE_BYTES as u64 + 1).read_to_string(&mut text))
                    .map_err(|cause| refuse(cause.to_string()))?;
            }
        }
        if self.sources.files().map(|(_, text)| text.len()).sum::<usize>() + text.len() > MAX_SOURCE_BYTES {
            return Err(refuse(format!(
                "it takes the program over the limit of {} MiB",
                MAX_SOURCE_BYTES >> 20
            )));
        }
        self.sources.add(simple.display().to_string(), text.trim_start_matches('\u{feff}').to_owned());
        self.paths.push(path);
        Ok(self.paths.len() - 1)
    }

    fn import(&mut self, importer: usize, path: &str) -> Result<usize, String> {
        let standard = STANDARD_LIBRARY.iter().any(|(name, _)| *name == path);
        let added =
            self.add(if standard { path.into() } else { self.paths[importer].with_file_name("").join(path) });
        added.map_err(|cause| match path.starts_with("std/") {
            true => {
                let names: Vec<&str> = STANDARD_LIBRARY[1..].iter().map(|(name, _)| *name).collect();
                format!("there is no {path}; the standard library has {}", names.join(", "))
            }
            false => cause,
        })
    }

    fn setting(&mut self, text: &str) -> Result<Setting, String> {
        if text.to_ascii_lowercase().ends_with(".ph") {
            return self.import(0, text).map(Setting::Module);
        }
        let ty = ir::Scalar::NAMEABLE.into_iter().find(|ty| ty.name() == text);
        (text.parse().ok().map(Setting::Int))
            .or_else(|| text.parse().ok().map(Setting::Float))
            .or_else(|| text.parse().ok().map(Setting::Bool))
            .or(ty.map(Setting::Type))
            .ok_or_else(|| format!("`{text}` is not a number, a bool, a type or a .ph file"))
    }

    fn parse(&mut self, number: usize) -> Result<Module, Diagnostic> {
        let file =
            syntax::parse(self.sources.files().nth(number).map_or("", |(_, text)| text), number as u32)?;
        let standard = STANDARD_LIBRARY.iter().any(|(name, _)| Path::new(name) == self.paths[number]);
        let mut module = Module { imports: Vec::new(), items: HashMap::new(), standard, file };
        for ast::Import { path, .. } in &module.file.imports {
            module
                .imports
                .push(self.import(number, &path.text).map_err(|cause| Diagnostic::new(path.span, cause))?);
        }
        for (place, name) in module.file.items.iter().map(ast::Item::name).enumerate() {
            if module.items.insert(name.text.clone(), place).is_some() {
                return Err(Diagnostic::new(name.span, format!("`{}` is defined twice", name.text)));
            }
        }
        Ok(module)
    }

    fn choose_kernel(&self, kernels: &[ast::Kernel]) -> Result<usize, String> {
        let names: Vec<&str> = kernels.iter().map(|kernel| kernel.name.text.as_str()).collect();
        let wanted = self.request.kernel.as_deref();
        let matching: Vec<usize> =
            (0..names.len()).filter(|&at| wanted.is_none_or(|name| names[at] == name)).collect();
        match (matching.as_slice(), wanted) {
            (&[only], _) => Ok(only),
            _ if names.is_empty() => Err("it holds no kernel".to_owned()),
            ([], Some(name)) => Err(format!("it has no kernel `{name}`, only {}", names.join(", "))),
            (_, Some(name)) => Err(format!("it has two kernels named `{name}`")),
            (_, None) => Err(format!("it has several kernels; choose one of {}", names.join(", "))),
        }
    }
}

/// Refuses a setting that nothing declares, which is usually a misspelling.
fn check_settings(
    settings: &BTreeMap<String, Setting>,
    modules: &[Module],
    kernel: usize,
) -> Result<(), String> {
    let items = modules.iter().flat_map(|module| &module.file.items);
    let params = items.filter(|item| matches!(item, ast::Item::Param { .. })).map(ast::Item::name);
    let tuners = modules[0].file.kernels[kernel]
        .attributes
        .iter()
        .filter(|attribute| attribute.name.text == "autotune");
    let tuned =
        tuners.flat_map(|attribute| &attribute.arguments).filter_map(|argument| argument.name.as_ref());
    let known: Vec<&str> = tuned.chain(params).map(|name| name.text.as_str()).collect();
    match settings.keys().find(|name| !known.contains(&name.as_str())) {
        Some(name) if known.is_empty() => {
            Err(format!("cannot set {name}: it has no `param` or @autotune constant"))
        }
        Some(name) => Err(format!("cannot set {name}: its settings are {}", known.join(", "))),
        None => Ok(()),
    }
}
