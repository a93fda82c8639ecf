//! The sampling settings that a request, a model's file and Phobos may each give, in that order of precedence.

use phobos_gguf::ModelFile;

use crate::Result;
use crate::backend::Draw;
use crate::error::require;

const PREFIX: &str = "general.sampling.";
/// The keys that turn on samplers which Phobos lacks.
const UNSUPPORTED: [&str; 3] = ["mirostat", "xtc_probability", "dry_multiplier"];

/// What the engine is told of a reply. The setters of [`GenerateOptions`](crate::GenerateOptions) say what each field means.
#[derive(Clone, Debug, Default)]
pub(crate) struct SamplingParams {
    pub settings: Settings,
    pub biases: Vec<(u32, f32)>,
    pub seed: Option<u64>,
    pub logprobs: Option<usize>,
    pub speculate: bool,
    pub priority: i32,
    pub ignores_eos: bool,
}

/// `None` leaves a setting to the next in precedence.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Settings {
    pub temperature: Option<f32>,
    pub top_k: Option<usize>,
    pub top_p: Option<f32>,
    pub min_p: Option<f32>,
    pub repeat_penalty: Option<f32>,
    pub frequency_penalty: Option<f32>,
    pub presence_penalty: Option<f32>,
    pub penalty_window: Option<usize>,
}

#[derive(Clone, Copy)]
pub(super) struct Penalties {
    pub repeat: f32,
    pub frequency: f32,
    pub presence: f32,
    pub window: usize,
}

impl Settings {
    /// What a model's makers recommend. It is only advice, so a bad value is passed over with a warning.
    pub fn of(file: &ModelFile) -> Settings {
        let mut settings = Settings::default();
        for (key, value) in file.metadata().filter(|(key, _)| key.starts_with(PREFIX)) {
            let (name, mut changed) = (&key[PREFIX.len()..], settings);
            let number = file.get::<f32>(key).unwrap_or(f32::NAN);
            // As in llama.cpp, a negative top-k keeps all tokens, and a negative window is the whole context.
            let count = Some(if number < 0.0 { usize::MAX } else { number as usize });
            match name {
                "temp" => changed.temperature = Some(number.max(0.0)),
                "top_k" => changed.top_k = count,
                "top_p" => changed.top_p = Some(number),
                "min_p" => changed.min_p = Some(number),
                "penalty_repeat" => changed.repeat_penalty = Some(number),
                "penalty_freq" => changed.frequency_penalty = Some(number),
                "penalty_present" => changed.presence_penalty = Some(number),
                "penalty_last_n" => changed.penalty_window = count,
                _ if UNSUPPORTED.contains(&name) && number != 0.0 => {
                    log::warn!("{}: `{key}` asks for a sampler that Phobos lacks", file.path().display())
                }
                _ => continue,
            }
            match require(!number.is_nan(), || "it is not a number".into()).and_then(|()| changed.check()) {
                Ok(()) => settings = changed,
                Err(cause) => {
                    log::warn!("{}: `{key}` is {value}, and is ignored: {cause}", file.path().display())
                }
            }
        }
        settings
    }

    pub fn or(&self, other: &Settings) -> Settings {
        Settings {
            temperature: self.temperature.or(other.temperature),
            top_k: self.top_k.or(other.top_k),
            top_p: self.top_p.or(other.top_p),
            min_p: self.min_p.or(other.min_p),
            repeat_penalty: self.repeat_penalty.or(other.repeat_penalty),
            frequency_penalty: self.frequency_penalty.or(other.frequency_penalty),
            presence_penalty: self.presence_penalty.or(other.presence_penalty),
            penalty_window: self.penalty_window.or(other.penalty_window),
        }
    }

    pub fn check(&self) -> Result<()> {
        for (name, value, range, wording) in [
            ("the temperature", self.temperature, 0.0..=f32::MAX, "0 or more"),
            ("top-p", self.top_p, 0.0..=1.0, "from 0 to 1"),
            ("min-p", self.min_p, 0.0..=1.0, "from 0 to 1"),
            ("the repeat penalty", self.repeat_penalty, 0.01..=100.0, "from 0.01 to 100"),
            ("the frequency penalty", self.frequency_penalty, -100.0..=100.0, "from -100 to 100"),
            ("the presence penalty", self.presence_penalty, -100.0..=100.0, "from -100 to 100"),
        ] {
            let Some(value) = value else { continue };
            require(range.contains(&value), || format!("{name} must be {wording}, not {value}"))?;
        }
        Ok(())
    }

    pub(super) fn draw(&self) -> Draw {
        Draw {
            temperature: self.temperature.unwrap_or(0.8),
            top_k: self.top_k.unwrap_or(40).try_into().unwrap_or(0),
            top_p: self.top_p.unwrap_or(0.95),
            min_p: self.min_p.unwrap_or(0.05),
            point: 0.0,
        }
    }

    /// `None` if they would change no logit.
    pub(super) fn penalties(&self) -> Option<Penalties> {
        let (repeat, window) = (self.repeat_penalty.unwrap_or(1.0), self.penalty_window.unwrap_or(64));
        let [frequency, presence] =
            [self.frequency_penalty, self.presence_penalty].map(Option::unwrap_or_default);
        let has_effect = window > 0 && (repeat, frequency, presence) != (1.0, 0.0, 0.0);
        has_effect.then_some(Penalties { repeat, frequency, presence, window })
    }
}
