//! Cells that hold a number and perhaps a unit, as nvidia-smi and Grafana write them.

use crate::recording::row::{filled, real};

const SECONDS: [(&[&str], f64); 9] = [
    (&["ns"], 1e-9),
    (&["us", "µs", "μs"], 1e-6),
    (&["ms"], 1e-3),
    (&["s", "sec"], 1.0),
    (&["min", "mins"], 60.0),
    (&["h", "hour", "hours"], 3600.0),
    (&["day", "days"], 86_400.0),
    (&["week", "weeks"], 604_800.0),
    (&["year", "years"], 31_536_000.0),
];
/// Grafana's, for a count.
const MULTIPLES: [(&[&str], f64); 4] =
    [(&["K", "k"], 1e3), (&["M", "Mil"], 1e6), (&["G", "Bil"], 1e9), (&["T", "Tri"], 1e12)];
const PREFIXES: [(&str, f64); 16] = [
    ("", 1.0),
    ("n", 1e-9),
    ("µ", 1e-6),
    ("μ", 1e-6),
    ("m", 1e-3),
    ("k", 1e3),
    ("K", 1e3),
    ("M", 1e6),
    ("G", 1e9),
    ("T", 1e12),
    ("P", 1e15),
    ("Ki", 1024.0),
    ("Mi", (1u64 << 20) as f64),
    ("Gi", (1u64 << 30) as f64),
    ("Ti", (1u64 << 40) as f64),
    ("Pi", (1u64 << 50) as f64),
];
const BASES: [&str; 17] =
    ["%", "°C", "°F", "B", "b", "bit", "Bps", "bps", "W", "Wh", "J", "V", "A", "Hz", "p", "io", "ops"];

/// Also `None` for nvidia-smi's `[N/A]` and `[Not Supported]`, Grafana's `undefined` and pmrep's `?`.
pub fn present(cell: &str) -> Option<&str> {
    filled(cell).filter(|text| {
        let is_bracketed = text.starts_with('[') && text.ends_with(']');
        !is_bracketed && !["undefined", "None", "<NA>", "?"].contains(text)
    })
}

/// A multiple of a base unit, such as 1024 `B`. The base of a mere count is empty.
#[derive(Clone)]
pub struct Unit {
    factor: f64,
    base: String,
}

impl Unit {
    /// The one at the end of a title, as in `memory.used [MiB]`.
    pub fn of_title(title: &str) -> Option<Self> {
        Self::parse(title.strip_suffix([']', ')'])?.rsplit_once(['[', '('])?.1, true)
    }

    /// With `may_be_any`, a word that is not known is a base of its own.
    fn parse(text: &str, may_be_any: bool) -> Option<Self> {
        let unit = |factor: f64, base: &str| Self { factor, base: base.to_owned() };
        let look_up = |table: &[(&[&str], f64)], word: &str| {
            table.iter().find(|it| it.0.contains(&word)).map(|it| it.1)
        };
        let prefixed = |&(prefix, factor): &(&str, f64)| {
            text.strip_prefix(prefix).filter(|base| BASES.contains(base)).map(|base| unit(factor, base))
        };
        if let Some((multiple, rest)) = text.split_once(' ') {
            let (factor, rest) = (look_up(&MULTIPLES, multiple)?, Self::parse(rest, true)?);
            return Some(unit(factor * rest.factor, &rest.base));
        } else if let Some(amount) = text.strip_suffix("/s") {
            return Self::parse(amount, true)
                .map(|amount| unit(amount.factor, &format!("{}/s", amount.base)));
        }
        let is_word = (1..=10).contains(&text.len()) && text.chars().all(|c| c.is_alphabetic() || c == '/');
        look_up(&SECONDS, text)
            .map(|factor| unit(factor, "s"))
            .or_else(|| look_up(&MULTIPLES, text).map(|factor| unit(factor, "")))
            .or_else(|| PREFIXES.iter().find_map(prefixed))
            .or_else(|| (may_be_any && is_word).then(|| unit(1.0, text)))
    }
}

pub struct Quantity {
    number: f64,
    unit: Option<Unit>,
}

impl Quantity {
    /// A unit that is not known needs a space before it, so that a slip such as `2o` is no quantity.
    pub fn parse(text: &str, has_decimal_comma: bool) -> Option<Self> {
        if let Some(number) = real(text, has_decimal_comma) {
            return Some(Self { number, unit: None });
        }
        let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && !".,+-".contains(c))?);
        let number = real(number, has_decimal_comma)?;
        let unit = Unit::parse(unit.trim(), unit.starts_with(char::is_whitespace))?;
        (number * unit.factor).is_finite().then_some(Self { number, unit: Some(unit) })
    }

    pub fn is_plain(&self) -> bool {
        self.unit.is_none()
    }

    /// Its value, and the base unit of that. In the unit of its column's title, it is like a plain number.
    pub fn value(&self, of_title: Option<&Unit>) -> (f64, &str) {
        match (&self.unit, of_title) {
            (None, _) => (self.number, ""),
            (Some(own), Some(title)) if own.base == title.base => {
                (self.number * (own.factor / title.factor), "")
            }
            (Some(own), _) => (self.number * own.factor, &own.base),
        }
    }
}
