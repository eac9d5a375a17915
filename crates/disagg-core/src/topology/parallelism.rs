//! Tensor, pipeline, attention-data and context parallelism, as helpers that compute holdings.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use super::{Holding, MAX_RANKS, Split};
use crate::model::Model;
use crate::{Error, Result, ensure, error};

/// How an instance divides the model. Parses from and prints as `tp2pp2`, `dp4`, `tp2cp2` and so on.
///
/// Ranks are numbered with CP fastest, then TP, then DP, then PP.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    tp: u32,
    dp: u32,
    pp: u32,
    cp: u32,
    stage_layers: Option<Vec<u32>>,
}

/// One rank of a [`Topology`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rank {
    topology: Topology,
    index: u32,
}

impl Default for Topology {
    fn default() -> Self {
        Self { tp: 1, dp: 1, pp: 1, cp: 1, stage_layers: None }
    }
}

impl Topology {
    /// Splits heads over `size` ranks. Where they do not divide, the first ranks hold one more.
    #[must_use]
    pub fn tp(self, size: u32) -> Self {
        Self { tp: size, ..self }
    }

    /// Makes `size` attention-DP groups, each with whole requests of its own.
    #[must_use]
    pub fn dp(self, size: u32) -> Self {
        Self { dp: size, ..self }
    }

    /// Splits layers over `size` stages. Where they do not divide, the first stages hold one more.
    #[must_use]
    pub fn pp(self, size: u32) -> Self {
        Self { pp: size, stage_layers: None, ..self }
    }

    /// Splits layers over stages of exactly these lengths.
    #[must_use]
    pub fn pp_stages(self, layers: impl IntoIterator<Item = u32>) -> Self {
        // One stage too many is enough to be refused, and an iterator may be endless.
        let layers: Vec<_> = layers.into_iter().take(MAX_RANKS as usize + 1).collect();
        Self { pp: layers.len() as u32, stage_layers: Some(layers), ..self }
    }

    /// Deals blocks out to `size` ranks in turn. Per-request state is split by head over TP × CP.
    #[must_use]
    pub fn cp(self, size: u32) -> Self {
        Self { cp: size, ..self }
    }

    /// The number of ranks.
    pub fn size(&self) -> u32 {
        [self.tp, self.dp, self.pp, self.cp].into_iter().fold(1, u32::saturating_mul)
    }

    /// Rank number `index`.
    pub fn rank(&self, index: u32) -> Rank {
        Rank { topology: self.clone(), index }
    }

    /// Every rank, in order. A topology with too many ranks gives only its first 1,025, and each of those
    /// refuses to compute its holding.
    pub fn ranks(&self) -> impl Iterator<Item = Rank> {
        (0..self.size().min(MAX_RANKS + 1)).map(|index| self.rank(index))
    }

    fn check_size(&self) -> Result<()> {
        ensure!((1..=MAX_RANKS).contains(&self.size()), Invalid, "{self} must have 1 to {MAX_RANKS} ranks");
        Ok(())
    }

    fn stage(&self, stage: u32, layers: u32) -> Result<Range<u32>> {
        let Some(lengths) = &self.stage_layers else {
            ensure!(self.pp <= layers, Invalid, "{self} has more stages than the model's {layers} layers");
            return Ok(Split { index: stage, of: self.pp }.range(layers));
        };
        let total: u64 = lengths.iter().copied().map(u64::from).sum();
        ensure!(
            total == u64::from(layers),
            Invalid,
            "stages of {lengths:?} layers do not make the model's {layers}"
        );
        let start = lengths[..stage as usize].iter().sum();
        Ok(start..start + lengths[stage as usize])
    }
}

impl Rank {
    /// Rank `index` of plain tensor parallelism over `size` ranks.
    pub fn tp(size: u32, index: u32) -> Self {
        Topology::default().tp(size).rank(index)
    }

    /// What this rank holds of `model`.
    ///
    /// # Errors
    /// If the topology has no such rank, or its stages do not fit the model's layers.
    pub fn holding(&self, model: &Model) -> Result<Holding> {
        let topology = &self.topology;
        let index = self.index;
        topology.check_size()?;
        ensure!(index < topology.size(), Invalid, "{topology} has no rank {index}");
        let Topology { tp, dp, pp, cp, .. } = *topology;
        let stage = index / (cp * tp * dp);
        let layers = topology.stage(stage, model.layers().end)?;
        // Draft layers are numbered after the model's own, and lie on the last stage.
        let drafts = model.buffers().iter().map(|buffer| buffer.layer);
        let drafts = drafts.filter(|layer| stage == pp - 1 && !model.layers().contains(layer));
        Ok(Holding::layers(layers.chain(drafts))
            .split_heads(Split { index: index / cp % tp, of: tp })
            .split_state(Split { index: index % (cp * tp), of: cp * tp })
            .split_blocks(Split { index: index % cp, of: cp })
            .in_dp_group(index / (cp * tp) % dp))
    }
}

impl fmt::Display for Topology {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.size() == 1 {
            return f.write_str("tp1");
        }
        let axes = [("dp", self.dp), ("tp", self.tp), ("pp", self.pp), ("cp", self.cp)];
        for (name, size) in axes {
            if size != 1 {
                write!(f, "{name}{size}")?;
            }
        }
        Ok(())
    }
}

impl FromStr for Topology {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let bad =
            || error!(Invalid, "{text:?} is no topology; join tpN, ppN, dpN and cpN once each, as in tp2pp2");
        let lower = text.to_ascii_lowercase();
        let mut sizes = [None; 4];
        let mut rest = lower.as_str();
        loop {
            let axis =
                ["tp", "dp", "pp", "cp"].iter().position(|name| rest.starts_with(name)).ok_or_else(bad)?;
            let tail = rest[2..].trim_start_matches(|character: char| character.is_ascii_digit());
            let size = rest[2..rest.len() - tail.len()].parse().map_err(|_| bad())?;
            if sizes[axis].is_some() {
                return Err(bad());
            }
            sizes[axis] = Some(size);
            rest = tail;
            if rest.is_empty() {
                let [tp, dp, pp, cp] = sizes.map(|size| size.unwrap_or(1));
                let topology = Self { tp, dp, pp, cp, stage_layers: None };
                topology.check_size()?;
                return Ok(topology);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Buffer, DType, LifeCycle};

    #[test]
    fn a_topology_prints_as_it_parses() {
        for text in ["tp1", "tp2pp2", "dp4", "tp2cp2", "dp2tp2pp3cp2"] {
            assert_eq!(text.parse::<Topology>().unwrap().to_string(), text);
        }
        for text in ["", "tp", "tp0", "2", "tp2tp2", "tp2x", "tp99999999999", "tp4096pp4096", "tpé"] {
            assert!(text.parse::<Topology>().is_err(), "{text}");
        }
    }

    #[test]
    fn ranks_are_numbered_by_stage_then_tensor_then_context() {
        let model = Model::attention(7, 4, 8, DType::Bf16).unwrap();
        let holding = "tp2pp2cp2".parse::<Topology>().unwrap().rank(6).holding(&model).unwrap();
        let held: Vec<_> = model.buffers().iter().step_by(2).map(|buffer| holding.heads(buffer)).collect();
        assert_eq!(held, [0..0, 0..0, 0..0, 0..0, 2..4, 2..4, 2..4]);
        assert_eq!(holding.blocks(LifeCycle::Full), Split { index: 0, of: 2 });
    }

    #[test]
    fn draft_layers_lie_on_the_last_stage_and_do_not_shift_the_split() {
        let model = Model::attention(3, 1, 8, DType::Bf16).unwrap();
        let model = model.with_buffers(Buffer::attention(3, 1, 8, DType::Bf16)).unwrap();
        let last = Topology::default().pp(2).rank(1).holding(&model).unwrap();
        assert_eq!(last.layers_held(&model), [2, 3]);
    }

    #[test]
    fn stages_must_fit_the_model() {
        let model = Model::attention(3, 1, 8, DType::Bf16).unwrap();
        for topology in [Topology::default().pp(4), Topology::default().pp_stages([1, 1])] {
            assert!(topology.rank(0).holding(&model).is_err());
        }
        let uneven = Topology::default().pp_stages([1, 2]).rank(1).holding(&model).unwrap();
        assert_eq!(uneven.layers_held(&model), [1, 2]);
    }

    impl Holding {
        fn layers_held(&self, model: &Model) -> Vec<u32> {
            let keys = model.buffers().iter().step_by(2);
            keys.filter(|buffer| !self.heads(buffer).is_empty()).map(|buffer| buffer.layer).collect()
        }
    }
}
