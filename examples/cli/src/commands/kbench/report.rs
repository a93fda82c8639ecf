//! `kbench`'s results, as a table, CSV or JSON.

use serde::Serialize;

#[derive(Serialize)]
pub struct Line {
    pub row: &'static str,
    pub shape: String,
    pub device: String,
    pub chip: &'static str,
    pub median_us: f64,
    pub rate: f64,
    pub unit: &'static str,
    pub cublas_median_us: Option<f64>,
    pub cublas_rate: Option<f64>,
    pub share_of_cublas: Option<f64>,
    pub share_of_peak: Option<f64>,
    pub registers: u32,
    pub spilled_bytes: u32,
    pub shared_bytes: u32,
    pub blocks_per_sm: u32,
    pub settings: String,
}

pub const HEADING: &str = "\
| row        | shape            |        us |           rate |  cuBLAS | of cuBLAS | of peak | regs | spilled | shared | settings
|------------|------------------|----------:|---------------:|--------:|----------:|--------:|-----:|--------:|-------:|---------
";

impl Line {
    /// The line under [`HEADING`].
    pub fn in_table(&self) -> String {
        let Self {
            row, shape, median_us, rate, unit, registers, spilled_bytes, shared_bytes, settings, ..
        } = self;
        let percent = |share: Option<f64>| share.map_or("-".into(), |share| format!("{:.1}%", share * 100.0));
        let theirs = self.cublas_rate.map_or("-".into(), |rate| format!("{rate:.1}"));
        format!(
            "| {row:<10} | {shape:<16} | {median_us:>9.1} | {rate:>6.1} {unit:<7} | {theirs:>7} | {:>9} | {:>7} \
             | {registers:>4} | {spilled_bytes:>7} | {shared_bytes:>6} | {settings}\n",
            percent(self.share_of_cublas),
            percent(self.share_of_peak),
        )
    }
}

/// The fields of the JSON. Text is quoted, and what is missing is left empty.
pub fn csv(lines: &[Line]) -> serde_json::Result<String> {
    use serde_json::Value;
    let cell = |value: &Value| match value {
        Value::Null => String::new(),
        Value::String(text) => format!("\"{}\"", text.replace('"', "\"\"")),
        number => number.to_string(),
    };
    let mut text = String::new();
    for line in lines {
        let Value::Object(fields) = serde_json::to_value(line)? else { continue };
        if text.is_empty() {
            text = fields.keys().cloned().collect::<Vec<_>>().join(",") + "\n";
        }
        text += &(fields.values().map(cell).collect::<Vec<_>>().join(",") + "\n");
    }
    Ok(text)
}
