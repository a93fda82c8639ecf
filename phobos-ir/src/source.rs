//! Source files, places in them, and the errors that point at those places.

use annotate_snippets::{AnnotationKind, Level, Renderer, Snippet};

/// A run of bytes in one of a program's [`Sources`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Span {
    /// The number that [`Sources::add`] gave.
    pub file: u32,
    /// The first byte.
    pub start: u32,
    /// The byte after the last.
    pub end: u32,
}

impl Span {
    /// The span from the start of this one to the end of `last`.
    pub fn to(self, last: Span) -> Span {
        Span { end: last.end.max(self.end), ..self }
    }
}

/// An error that has yet to be joined with its source text.
#[derive(Clone, Debug)]
pub struct Diagnostic {
    /// The cause.
    pub message: String,
    /// The place at fault.
    pub span: Span,
    /// The calls that led to `span`, innermost first.
    pub calls: Vec<Span>,
}

impl Diagnostic {
    /// One that no call led to.
    pub fn new(span: Span, message: impl Into<String>) -> Self {
        Self { message: message.into(), span, calls: Vec::new() }
    }
}

/// A kernel that cannot be compiled. It displays as the cause, the source line and a caret.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct CompileError(pub(crate) String);

/// The files of one program: the root first, then its imports.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    files: Vec<(String, String)>,
}

/// Callers past this many are left out of an error.
const CALLS_SHOWN: usize = 4;

impl Sources {
    /// Adds a file and returns the number that its spans carry.
    pub fn add(&mut self, name: String, text: String) -> u32 {
        self.files.push((name, text));
        self.files.len() as u32 - 1
    }

    /// Each file's name and text.
    pub fn files(&self) -> impl Iterator<Item = (&str, &str)> {
        self.files.iter().map(|(name, text)| (name.as_str(), text.as_str()))
    }

    pub(crate) fn text(&self, span: Span) -> &str {
        &self.files[span.file as usize].1[span.start as usize..span.end as usize]
    }

    /// The file name, line and column at which `span` starts, counting from 1.
    pub fn locate(&self, span: Span) -> (&str, usize, usize) {
        let Some((name, text)) = self.files.get(span.file as usize) else { return ("?", 1, 1) };
        let before = &text[..span.start as usize];
        let line_start = before.rfind('\n').map_or(0, |at| at + 1);
        (name, before.matches('\n').count() + 1, before[line_start..].chars().count() + 1)
    }

    /// Joins it with the lines that it points at.
    pub fn render(&self, diagnostic: &Diagnostic) -> CompileError {
        let snippet = |span: Span, kind: AnnotationKind, label: Option<&'static str>| {
            let (name, text) = self.files.get(span.file as usize)?;
            let marked = kind.span(span.start as usize..span.end as usize).label(label);
            Some(Snippet::source(text).path(name).annotation(marked))
        };
        let calls = diagnostic.calls.iter().take(CALLS_SHOWN);
        let report = Level::ERROR
            .primary_title(&diagnostic.message)
            .elements(snippet(diagnostic.span, AnnotationKind::Primary, None))
            .elements(calls.filter_map(|&call| snippet(call, AnnotationKind::Context, Some("called here"))));
        let text = Renderer::plain().render(&[report]);
        // Whoever prints the error adds a prefix of their own.
        CompileError(text.strip_prefix("error: ").unwrap_or(&text).to_owned())
    }
}
