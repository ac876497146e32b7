//! The value of a formula that depends on nothing in the simulation.

use super::syntax::is_name_char;

/// Loosest first. LAMMPS applies each level from left to right, `^` too, and a sign before any of them.
const OPERATORS: [&[&str]; 7] =
    [&["||"], &["&&"], &["==", "!="], &["<=", ">=", "<", ">"], &["+", "-"], &["*", "/", "%"], &["^"]];
const MOST_BYTES: usize = 2000;

/// `None` if the formula holds anything but numbers, arithmetic, and the names that `value_of` knows.
pub fn evaluate(formula: &str, value_of: &dyn Fn(&str) -> Option<f64>) -> Option<f64> {
    // This bounds the depth of the recursion.
    if formula.len() > MOST_BYTES {
        return None;
    }
    let mut parser = Parser { rest: formula, value_of };
    let value = parser.level(0)?;
    (parser.rest.trim().is_empty() && value.is_finite()).then_some(value)
}

/// The condition of an `if`, in which words may be compared too.
pub fn holds(condition: &str) -> Option<bool> {
    let words = std::cell::RefCell::new(Vec::<String>::new());
    // Equal words get equal numbers, far from any that a script would compare them with.
    let number_of = |word: &str| {
        let mut words = words.borrow_mut();
        words.push(word.to_owned());
        words.iter().position(|known| known == word).map(|index| -1e15 - index as f64)
    };
    evaluate(condition, &number_of).map(|value| value != 0.0)
}

/// As C's `%.{digits}g`.
pub fn printed(value: f64, digits: usize) -> String {
    let trimmed = |number: &str| match number.contains('.') {
        true => number.trim_end_matches('0').trim_end_matches('.').to_owned(),
        false => number.to_owned(),
    };
    let scientific = format!("{value:.*e}", digits - 1);
    let (mantissa, exponent) = scientific.split_once('e').unwrap_or_default();
    match exponent.parse::<isize>().unwrap_or_default() {
        exponent if exponent < -4 || exponent >= digits as isize => {
            format!("{}e{exponent:+03}", trimmed(mantissa))
        }
        exponent => trimmed(&format!("{value:.*}", (digits - 1).saturating_add_signed(-exponent))),
    }
}

struct Parser<'a> {
    rest: &'a str,
    value_of: &'a dyn Fn(&str) -> Option<f64>,
}

impl<'a> Parser<'a> {
    fn takes(&mut self, token: &str) -> bool {
        self.rest.trim_start().strip_prefix(token).map(|rest| self.rest = rest).is_some()
    }

    fn take_while(&mut self, mut belongs: impl FnMut(char) -> bool) -> &'a str {
        let (taken, rest) = self.rest.split_at(self.rest.find(|c| !belongs(c)).unwrap_or(self.rest.len()));
        self.rest = rest;
        taken
    }

    fn level(&mut self, level: usize) -> Option<f64> {
        let Some(operators) = OPERATORS.get(level) else { return self.operand() };
        let mut left = self.level(level + 1)?;
        while let Some(operator) = operators.iter().find(|operator| self.takes(operator)) {
            let right = self.level(level + 1)?;
            left = match *operator {
                "||" => f64::from(left != 0.0 || right != 0.0),
                "&&" => f64::from(left != 0.0 && right != 0.0),
                "==" => f64::from(left == right),
                "!=" => f64::from(left != right),
                "<=" => f64::from(left <= right),
                ">=" => f64::from(left >= right),
                "<" => f64::from(left < right),
                ">" => f64::from(left > right),
                "+" => left + right,
                "-" => left - right,
                "*" => left * right,
                "/" => left / right,
                "%" => left % right,
                _ => left.powf(right),
            };
        }
        Some(left)
    }

    fn operand(&mut self) -> Option<f64> {
        self.rest = self.rest.trim_start();
        if self.takes("-") {
            Some(-self.operand()?)
        } else if self.takes("!") {
            Some(f64::from(self.operand()? == 0.0))
        } else if self.takes("(") {
            let value = self.level(0)?;
            self.takes(")").then_some(value)
        } else if self.rest.starts_with(|c: char| c.is_ascii_digit() || c == '.') {
            let mut before = ' ';
            let number = self.take_while(|c| {
                let is_sign = matches!(c, '+' | '-') && matches!(before, 'e' | 'E');
                before = c;
                is_sign || c.is_ascii_digit() || matches!(c, '.' | 'e' | 'E')
            });
            number.parse().ok()
        } else {
            self.named()
        }
    }

    fn named(&mut self) -> Option<f64> {
        let function = match self.take_while(is_name_char) {
            "" => return None,
            name if !self.rest.starts_with('(') => return (self.value_of)(name),
            "sqrt" => f64::sqrt,
            "exp" => f64::exp,
            "ln" => f64::ln,
            "abs" => f64::abs,
            "sin" => f64::sin,
            "cos" => f64::cos,
            "floor" => f64::floor,
            "ceil" => f64::ceil,
            "round" => |value: f64| value.floor() + f64::from(value - value.floor() >= 0.5),
            _ => return None,
        };
        self.operand().map(function)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn operators_bind_as_in_lammps() {
        let value = |formula| evaluate(formula, &|name| (name == "v_a").then_some(3.0));
        assert_eq!(value("1 + 2*v_a - 1e-1*10"), Some(6.0));
        assert_eq!(value("-2^2 + 2^3^2 + round(-2.5)"), Some(66.0));
        for formula in ["lx", "1/0", "random(0,1,5)", "2 3", "(1", ""] {
            assert_eq!(value(formula), None, "{formula}");
        }
    }

    #[test]
    fn a_condition_compares_numbers_or_words() {
        assert_eq!(["a == a && 2 > 1", "a == b", "${x} > 1"].map(holds), [Some(true), Some(false), None]);
    }

    #[test]
    fn numbers_are_printed_as_by_c() {
        let found = [100000.0, 0.1 + 0.2, 1e-5, -2.5e15, 0.0].map(|value| printed(value, 15));
        assert_eq!(found, ["100000", "0.3", "1e-05", "-2.5e+15", "0"]);
    }
}
