//! How two sides' blocks cut a prompt into spans.
//!
//! A span ends wherever either side's block does, and exists only if both sides hold it. Those cuts repeat, so one
//! period of them is worked out for a connection, and any span of any request is then found by division.

use std::ops::Range;

use super::shape::Paging;
use crate::topology::Split;
use crate::{Result, ensure};

/// No request has a token this far on, so a longer period is cut short here.
const MAX_PERIOD: u64 = 1 << 25;
/// Over all bands of a plan. Blocks of one token against blocks of 4,096 over eight ranks make 32,768.
const MAX_CUTS: usize = 1 << 21;

/// The spans of every prompt, numbered from its start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pattern {
    period: u32,
    tokens_in_period: u32,
    longest_span: u32,
    /// The spans of the first period.
    cuts: Vec<Cut>,
}

/// One span, before it is clipped to the tokens of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cut {
    /// Its first token.
    pub start: u32,
    /// The token after its last.
    pub end: u32,
    /// The tokens in all earlier spans.
    pub tokens_before: u32,
}

impl Pattern {
    /// Works out one period. It counts each cut that it looks at in `effort`, and fails if that grows too large, since
    /// a peer chooses one side's block sizes.
    pub(super) fn new(sides: &[Paging; 2], effort: &mut usize) -> Result<Self> {
        // The period is the least common multiple of the two sides' own.
        let [first, second] = sides.map(|side| side.period());
        let period =
            (first / greatest_common_divisor(first, second)).saturating_mul(second).min(MAX_PERIOD) as u32;
        let mut pattern = Self { period, tokens_in_period: 0, longest_span: 0, cuts: Vec::new() };
        let mut start = 0;
        while start < period {
            *effort += 1;
            ensure!(
                *effort <= MAX_CUTS,
                Invalid,
                "blocks of {} and of {} tokens cut a prompt in over {MAX_CUTS} ways; use sizes that are more alike",
                sides[0].block_tokens,
                sides[1].block_tokens
            );
            let end =
                sides.iter().map(|side| (start + 1).next_multiple_of(side.unit())).fold(period, u32::min);
            if sides.iter().all(|side| side.held.takes(start / side.block_tokens)) {
                pattern.cuts.push(Cut { start, end, tokens_before: pattern.tokens_in_period });
                pattern.tokens_in_period += end - start;
                pattern.longest_span = pattern.longest_span.max(end - start);
            }
            start = end;
        }
        Ok(pattern)
    }

    /// After how many tokens the cuts repeat.
    pub fn period(&self) -> u32 {
        self.period
    }

    /// How many tokens of a period lie in spans.
    pub fn tokens_in_period(&self) -> u32 {
        self.tokens_in_period
    }

    /// The most tokens in a span.
    pub fn longest_span(&self) -> u32 {
        self.longest_span
    }

    /// How many spans a period has.
    pub fn spans_in_period(&self) -> u32 {
        self.cuts.len() as u32
    }

    /// A span, by a number that this pattern has given.
    #[inline]
    pub fn cut(&self, number: u32) -> Cut {
        let periods = number / self.spans_in_period();
        let cut = self.cuts[(number % self.spans_in_period()) as usize];
        Cut {
            start: cut.start + periods * self.period,
            end: cut.end + periods * self.period,
            tokens_before: cut.tokens_before + periods * self.tokens_in_period,
        }
    }

    /// The numbers of the spans that have some of `tokens`.
    pub(super) fn spans(&self, tokens: &Range<u32>) -> Range<u32> {
        if tokens.is_empty() {
            return 0..0;
        }
        self.spans_of_packed(self.tokens_before(tokens.start)..self.tokens_before(tokens.end))
    }

    /// Like [`spans`](Self::spans), but `tokens` are numbered as if those outside any span did not exist.
    pub(super) fn spans_of_packed(&self, tokens: Range<u32>) -> Range<u32> {
        if tokens.is_empty() {
            return 0..0;
        }
        let span_of = |token: u32| {
            let within = token % self.tokens_in_period;
            let index = self.cuts.partition_point(|cut| cut.tokens_before <= within) - 1;
            token / self.tokens_in_period * self.spans_in_period() + index as u32
        };
        span_of(tokens.start)..span_of(tokens.end - 1) + 1
    }

    /// How many tokens before this one lie in spans.
    pub(super) fn tokens_before(&self, token: u32) -> u32 {
        let within = token % self.period;
        let in_last_period = match self.cuts.get(self.cuts.partition_point(|cut| cut.end <= within)) {
            Some(cut) => cut.tokens_before + within.saturating_sub(cut.start),
            None => self.tokens_in_period,
        };
        token / self.period * self.tokens_in_period + in_last_period
    }

    /// How many of `tokens` lie in spans.
    pub(super) fn count(&self, tokens: &Range<u32>) -> u32 {
        if tokens.is_empty() { 0 } else { self.tokens_before(tokens.end) - self.tokens_before(tokens.start) }
    }

    /// The parts of `tokens` that lie in spans, a span at a time.
    pub(super) fn split(&self, tokens: Range<u32>) -> impl Iterator<Item = Range<u32>> {
        let cuts = self.spans(&tokens).map(|number| self.cut(number));
        cuts.map(move |cut| cut.start.max(tokens.start)..cut.end.min(tokens.end))
    }
}

impl Paging {
    /// After how many tokens both this side's cuts and its choice of blocks repeat.
    fn period(&self) -> u64 {
        if self.held == Split::WHOLE {
            return self.unit().into();
        }
        u64::from(self.block_tokens) * u64::from(self.held.of)
    }
}

fn greatest_common_divisor(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cache::Strides;

    fn side(block_tokens: u32, index: u32, of: u32) -> Paging {
        Paging {
            group: 0,
            block_tokens,
            blocks: 1,
            held: Split { index, of },
            strides: Strides::new(0, 0, 0),
        }
    }

    /// Looks at every token.
    fn split_naively(sides: &[Paging; 2], tokens: Range<u32>) -> Vec<Range<u32>> {
        let mut spans = Vec::<Range<u32>>::new();
        for token in
            tokens.filter(|token| sides.iter().all(|side| side.held.takes(token / side.block_tokens)))
        {
            match spans.last_mut() {
                Some(span) if sides.iter().all(|side| token % side.unit() != 0) => span.end += 1,
                _ => spans.push(token..token + 1),
            }
        }
        spans
    }

    #[test]
    fn any_tokens_are_split_as_by_looking_at_each() {
        let divided = Paging { strides: Strides::new(0, 0, 0).sub_blocks(2, 0), ..side(6, 1, 2) };
        let kinds = [
            side(1, 0, 1),
            side(4, 0, 1),
            side(6, 0, 1),
            side(4, 0, 2),
            side(4, 1, 2),
            side(3, 2, 3),
            divided,
        ];
        for sides in kinds.iter().flat_map(|&first| kinds.map(|second| [first, second])) {
            let pattern = Pattern::new(&sides, &mut 0).unwrap();
            for tokens in (0..40).flat_map(|start| (start..100).step_by(7).map(move |end| start..end)) {
                let expected = split_naively(&sides, tokens.clone());
                assert_eq!(Vec::from_iter(pattern.split(tokens.clone())), expected, "{sides:?}");
                assert_eq!(pattern.count(&tokens) as usize, expected.into_iter().flatten().count());
            }
        }
    }

    #[test]
    fn sizes_that_never_repeat_are_served_up_to_the_longest_prompt() {
        let sides = [side((1 << 20) - 1, 0, 1), side(1 << 20, 0, 1)];
        let last = (1 << 24) - 40..1 << 24;
        let pattern = Pattern::new(&sides, &mut 0).unwrap();
        assert_eq!(Vec::from_iter(pattern.split(last.clone())), split_naively(&sides, last));
    }

    #[test]
    fn sizes_that_would_take_too_long_are_refused() {
        let error = Pattern::new(&[side(1, 0, 1), side(1 << 20, 0, 8)], &mut 0).unwrap_err();
        assert!(error.to_string().contains("blocks of 1 and of 1048576 tokens"), "{error}");
    }
}
