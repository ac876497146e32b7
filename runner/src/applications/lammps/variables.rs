//! A script's variables, as far as they can be known before it runs.

use std::collections::BTreeMap;

use super::formula;
use super::syntax::{self, unquoted};

/// Of variables that refer to one another.
const MOST_DEPTH: usize = 20;

#[derive(Clone)]
enum Value {
    Text(String),
    Formula(String),
    /// Only LAMMPS can tell it.
    Unknown,
}

#[derive(Clone)]
pub struct Variables<'a> {
    values: BTreeMap<String, Value>,
    environment: &'a BTreeMap<String, String>,
}

impl<'a> Variables<'a> {
    /// `given` are those of the command line.
    pub fn new(given: &[(String, String)], environment: &'a BTreeMap<String, String>) -> Self {
        // Of two definitions, the first holds.
        let values =
            given.iter().rev().map(|(name, text)| (name.clone(), Value::Text(text.clone()))).collect();
        Self { values, environment }
    }

    /// Follows a `variable` command. False if relume does not know its style.
    pub fn define(&mut self, words: &[String]) -> bool {
        let word = |index: usize| words.get(index).map_or("", |word| unquoted(word));
        let (name, argument) = (word(1).to_owned(), word(3).to_owned());
        let value = match word(2) {
            "delete" => {
                self.values.remove(&name);
                return true;
            }
            "index" | "world" | "loop" | "file" if self.values.contains_key(&name) => return true,
            "index" | "world" => Value::Text(argument),
            // A string is substituted once more, which reaches what its quotes have hidden.
            "string" => Value::Text(self.substituted(&argument)),
            "getenv" => Value::Text(self.environment.get(&argument).cloned().unwrap_or_default()),
            "equal" | "internal" => Value::Formula(argument),
            "loop" | "file" | "format" | "atom" | "vector" | "atomfile" => Value::Unknown,
            _ => return false,
        };
        self.values.insert(name, value);
        true
    }

    /// What LAMMPS puts in the place of `$x`, `${name}` or `$(formula)`, if that is known.
    pub fn value(&self, substitution: &str) -> Option<String> {
        if let Some(formula) = substitution.strip_prefix("$(").and_then(|rest| rest.strip_suffix(')')) {
            return Some(formula::printed(self.evaluate(formula, 0)?, 20));
        }
        match self.values.get(substitution.trim_matches(['$', '{', '}']))? {
            Value::Text(text) => Some(text.clone()),
            Value::Formula(formula) => Some(formula::printed(self.evaluate(formula, 0)?, 15)),
            Value::Unknown => None,
        }
    }

    /// What is not known stays as it is written.
    pub fn substituted(&self, text: &str) -> String {
        syntax::substitute(text, |found| self.value(found).unwrap_or_else(|| found.to_owned()))
    }

    fn evaluate(&self, formula: &str, depth: usize) -> Option<f64> {
        formula::evaluate(formula, &|name| match self.values.get(name.strip_prefix("v_")?)? {
            Value::Text(text) => text.parse().ok(),
            Value::Formula(formula) if depth < MOST_DEPTH => self.evaluate(formula, depth + 1),
            _ => None,
        })
    }
}
