//! What a request would move between two instances, worked out without memory or connections.

use disagg_core::cache::Description;
use disagg_core::planner::{Plan, Routing, Wanted};
use disagg_core::topology::{Member, RankId};
use disagg_core::{Result, ensure};

/// What one context rank sends to one generation rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PairTraffic {
    /// The sender.
    pub context: u32,
    /// The receiver.
    pub generation: u32,
    /// Its share of the receiver's wanted blocks, counted whole.
    pub bytes: u64,
    /// How many contiguous pieces those are, if no two blocks are adjacent on either side.
    pub fragments: u64,
}

/// The non-empty pairs of one request, sorted. `context` and `generation` list every rank of each instance;
/// under attention DP the request is in group 0 of both.
///
/// # Errors
/// If the two would refuse each other, or the lengths are impossible.
pub fn traffic(
    context: &[Description],
    generation: &[Description],
    prompt_tokens: u32,
    cached_tokens: u32,
) -> Result<Vec<PairTraffic>> {
    let wanted = Wanted { prompt_tokens, cached_tokens };
    wanted.check()?;
    ensure!(!context.is_empty(), Invalid, "an instance has at least one rank");
    let members = [context, generation]
        .map(|ranks| ranks.iter().map(|rank| rank.member(String::new())).collect::<Vec<_>>());
    let routing = Routing::new(context[0].model(), &first_group(&members[0]), &first_group(&members[1]))?;
    let mut pairs = Vec::new();
    for (sender, from) in (0..).map(RankId).zip(context) {
        for receiver in routing.receivers(sender) {
            let Some(pair) = routing.pair(sender, receiver) else { continue };
            let plan = Plan::new(
                pair,
                from,
                &generation[receiver.0 as usize],
                ["the context side", "the generation side"],
            )?;
            let (bytes, fragments) = plan.nominal_traffic(wanted);
            if bytes > 0 {
                pairs.push(PairTraffic { context: sender.0, generation: receiver.0, bytes, fragments });
            }
        }
    }
    Ok(pairs)
}

fn first_group(members: &[Member]) -> Vec<(RankId, &Member)> {
    (0..).map(RankId).zip(members).filter(|(_, member)| member.holding.dp_rank() == 0).collect()
}
