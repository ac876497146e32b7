//! Times, as programs and spreadsheets write them.
//!
//! A large number counts from 1970, in the unit that puts it between 1973 and 5138. A small one is either a
//! spreadsheet's date, which counts days from 1900, or seconds from some start. One cell cannot tell which, nor
//! whether `01/02/2026` begins with the day, so the file's other times decide: they give its [`TimeStyle`].

use std::ops::Range;

use jiff::Timestamp;
use jiff::civil::{Date, DateTime, Time};
use jiff::fmt::strtime::BrokenDownTime;
use jiff::tz::Offset;

use super::row::unsigned;

pub const DAY_S: f64 = 86_400.0;
/// As Unix seconds, smaller numbers would be before 1973.
pub const LEAST_UNIX_S: f64 = 1e8;
/// A spreadsheet's numbers for the days of 1990 to 2099.
const SERIALS: Range<f64> = 32_874.0..73_051.0;
const SERIAL_OF_1970: f64 = 25_569.0;

/// Each with whether its day is first, if the same text could also be read the other way.
const DATES: [(&str, Option<bool>); 10] = [
    ("%Y-%m-%d", None),
    ("%Y/%m/%d", None),
    ("%d.%m.%Y", None),
    ("%d/%m/%Y", Some(true)),
    ("%m/%d/%Y", Some(false)),
    ("%d-%m-%Y", Some(true)),
    ("%m-%d-%Y", Some(false)),
    ("%d %b %Y", None),
    ("%d-%b-%Y", None),
    ("%b %d, %Y", None),
];
const CLOCKS: [&str; 4] = ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S %p", "%I:%M %p"];

const ANY_TIME: &str = "Unix seconds, or a time as in 2026-01-31T12:00:00Z";
const YEAR_FIRST: &str = "the year first, as in 2026-01-31 12:00: here the day or the month may be first";
const DAYS_OR_SECONDS: &str =
    "a time as in 2026-01-31 12:00: this file's numbers may be a spreadsheet's dates, or seconds";

#[derive(Clone, Copy, PartialEq)]
enum SmallNumbers {
    Seconds,
    Dates,
    Ambiguous,
}

/// What a file's times show about how to read those that are not clear alone.
#[derive(Clone, Copy)]
pub struct TimeStyle {
    small_numbers: SmallNumbers,
    is_day_first: Option<bool>,
    /// Some are a spreadsheet's numbers for days.
    pub has_serials: bool,
}

impl TimeStyle {
    pub fn of<'a>(texts: impl IntoIterator<Item = &'a str>, has_decimal_comma: bool) -> Self {
        let (mut dates, mut seconds, mut has_serials, mut is_clear) = (0, 0, false, false);
        let (mut some_day_is_first, mut some_month_is_first) = (false, false);
        for text in texts {
            match unsigned(text, has_decimal_comma) {
                Some(number) if number >= LEAST_UNIX_S => is_clear = true,
                Some(number) if numeric_date(text, number).is_none() => seconds += 1,
                Some(number) => {
                    dates += 1;
                    has_serials |= SERIALS.contains(&number);
                    is_clear |= number.fract() != 0.0 || !SERIALS.contains(&number);
                }
                None => {
                    if let [(_, is_day_first)] = readings(text)[..] {
                        is_clear = true;
                        some_day_is_first |= is_day_first == Some(true);
                        some_month_is_first |= is_day_first == Some(false);
                    }
                }
            }
        }
        // Seconds from a start pass through the range of dates too, but do not stay in it.
        let small_numbers = if dates < 4 * seconds || (seconds > 0 && !is_clear) {
            SmallNumbers::Seconds
        } else if is_clear {
            SmallNumbers::Dates
        } else {
            SmallNumbers::Ambiguous
        };
        Self {
            small_numbers,
            is_day_first: (some_day_is_first != some_month_is_first).then_some(some_day_is_first),
            has_serials: has_serials && small_numbers == SmallNumbers::Dates,
        }
    }
}

/// A time without an offset is in UTC. The error says what to write instead.
pub fn parse(
    text: &str,
    has_decimal_comma: bool,
    style: impl FnOnce() -> TimeStyle,
) -> Result<Timestamp, &'static str> {
    match unsigned(text, has_decimal_comma) {
        Some(number) if number >= LEAST_UNIX_S => digits_only(text).or_else(|| unix(number)).ok_or(ANY_TIME),
        Some(number) => match style().small_numbers {
            SmallNumbers::Seconds => unix(number).ok_or(ANY_TIME),
            SmallNumbers::Dates => numeric_date(text, number).ok_or(DAYS_OR_SECONDS),
            SmallNumbers::Ambiguous => Err(DAYS_OR_SECONDS),
        },
        None => match &readings(text)[..] {
            [] => Err(ANY_TIME),
            [(time, _)] => Ok(*time),
            several => {
                let is_day_first = style().is_day_first;
                several.iter().find(|it| it.1 == is_day_first).map(|it| it.0).ok_or(YEAR_FIRST)
            }
        },
    }
}

/// Whether it is a date in words or with separators, even one whose day and month could be swapped.
pub fn is_date(text: &str) -> bool {
    text.parse::<f64>().is_err() && !readings(text).is_empty()
}

/// A time of day.
pub fn clock(text: &str) -> Option<Time> {
    CLOCKS.iter().find_map(|format| Time::strptime(format, text).ok())
}

/// Seconds, milliseconds, microseconds or nanoseconds.
fn unix(number: f64) -> Option<Timestamp> {
    let micros = match number {
        ..1e11 => number * 1e6,
        ..1e14 => number * 1e3,
        ..1e17 => number,
        _ => number / 1e3,
    };
    (number < 1e20).then(|| Timestamp::from_microsecond(micros.round() as i64).ok()).flatten()
}

/// A spreadsheet's number for a day, or `20260131`.
fn numeric_date(text: &str, number: f64) -> Option<Timestamp> {
    if !SERIALS.contains(&number) {
        return digits_only(text);
    }
    // It takes eight decimals of a day to hold a millisecond. With fewer, the rest would be rounding error.
    let decimals = text.split_once(['.', ',']).map_or(0, |(_, decimals)| decimals.len());
    let step_ms = if decimals < 8 { 1e3 } else { 1.0 };
    let steps = ((number - SERIAL_OF_1970) * DAY_S * 1e3 / step_ms).round();
    Timestamp::from_millisecond((steps * step_ms) as i64).ok()
}

/// `20260131`, `202601311200` or `20260131120000`. As Unix times, these would be in the 1970s or after 2600.
fn digits_only(text: &str) -> Option<Timestamp> {
    if ![8, 12, 14].contains(&text.len()) || !text.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    let time: DateTime = format!("{}T{:0<6}", &text[..8], &text[8..]).parse().ok()?;
    (1990..2100).contains(&time.year()).then(|| Offset::UTC.to_timestamp(time).ok()).flatten()
}

/// What a time that is not a number may mean, and whether that takes the day to be before the month.
fn readings(text: &str) -> Vec<(Timestamp, Option<bool>)> {
    let text = text.trim_end_matches(" UTC");
    let in_utc = |time: DateTime| Offset::UTC.to_timestamp(time).ok();
    let two_words = || {
        let (date, time) = text.split_once(' ')?;
        Some(date.parse::<Date>().ok()?.to_datetime(clock(time)?))
    };
    if let Some(time) = text.parse().ok().or_else(|| in_utc(text.parse().ok().or_else(two_words)?)) {
        return vec![(time, None)];
    }
    let read = |&(format, is_day_first): &(&str, Option<bool>)| {
        let (date, length) = BrokenDownTime::parse_prefix(format, text).ok()?;
        let date = date.to_date().ok().filter(|date| date.year() >= 1970)?;
        let time = match text.get(length..)? {
            "" => Time::midnight(),
            rest => clock(rest.trim_start_matches([',', ' ']))?,
        };
        Some((in_utc(date.to_datetime(time))?, if date.day() != date.month() { is_day_first } else { None }))
    };
    let mut times: Vec<_> = DATES.iter().filter_map(read).collect();
    times.dedup();
    times
}
