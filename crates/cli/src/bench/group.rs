//! Collectives of typed values.

use std::time::Duration;

use disagg_transceiver::{RankGroup, Result, TcpGroup};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::failed;

pub struct Group {
    /// `None` for a process that is alone.
    others: Option<TcpGroup>,
    timeout: Duration,
}

impl Group {
    pub fn new(group: TcpGroup, timeout: Duration) -> Self {
        Self { others: Some(group), timeout }
    }

    pub fn alone() -> Self {
        Self { others: None, timeout: Duration::ZERO }
    }

    pub fn rank(&self) -> usize {
        self.others.as_ref().map_or(0, |group| group.rank() as usize)
    }

    pub fn gather<T: Serialize + DeserializeOwned>(&mut self, value: &T) -> Result<Vec<T>> {
        let value = serde_json::to_vec(value).map_err(failed)?;
        let values = match &mut self.others {
            Some(group) => group.all_gather(&value, self.timeout)?,
            None => vec![value],
        };
        values.iter().map(|value| serde_json::from_slice(value).map_err(failed)).collect()
    }

    pub fn barrier(&mut self) -> Result<()> {
        self.gather(&())?;
        Ok(())
    }

    /// The values of those who have one.
    pub fn collect<T: Serialize + DeserializeOwned>(&mut self, value: Option<T>) -> Result<Vec<T>> {
        Ok(self.gather(&value)?.into_iter().flatten().collect())
    }

    /// The first value that anyone has.
    pub fn share<T: Serialize + DeserializeOwned>(&mut self, value: Option<T>) -> Result<T> {
        self.collect(value)?.into_iter().next().ok_or_else(|| failed("the ranks are out of step"))
    }
}
