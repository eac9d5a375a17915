//! Stands in for a prefill that streams: each layer takes a set time, and is offered as it ends.

use std::collections::BTreeSet;
use std::time::Duration;

use disagg_transceiver::{
    Aux, CudaStream, Device, KvCache, KvSlice, ProgressWord, Result, Signal, TxSession,
};

use super::clock::now;
use super::job::Streaming;

pub struct Prefill {
    streaming: Streaming,
    layers: Vec<u32>,
    gpu: Option<GpuWork>,
}

/// The stream on which the layers run, and the word through which a graph reports each one's end.
struct GpuWork {
    stream: CudaStream,
    word: ProgressWord,
}

impl Prefill {
    pub fn new(streaming: Streaming, cache: &KvCache) -> Result<Self> {
        let gpu = match cache.device() {
            device @ Device::Cuda(ordinal) => {
                Some(GpuWork { stream: CudaStream::new(ordinal)?, word: ProgressWord::new(device)? })
            }
            _ => None,
        };
        Ok(Self { streaming, layers: layers(cache), gpu })
    }

    /// Returns the time at which the last layer ended.
    pub fn run(&self, session: &TxSession, aux: Aux) -> Result<Duration> {
        let time = self.streaming.layer_time;
        let Some(GpuWork { stream, word }) = &self.gpu else {
            let mut end = now();
            for &layer in &self.layers {
                std::thread::sleep(time);
                end = now();
                session.send(KvSlice::layer(layer))?;
            }
            session.finish(aux);
            return Ok(end);
        };
        if self.streaming.graph {
            let graph = stream.capture(|| {
                for _ in &self.layers {
                    stream.keep_busy(time)?;
                    stream.bump(word)?;
                }
                Ok(())
            })?;
            let before = word.value();
            for (bumps, &layer) in (before + 1..).zip(&self.layers) {
                session.send(KvSlice::layer(layer).after(word.reaches(bumps)))?;
            }
            graph.replay()?;
            return finish_after(&word.reaches(before + self.layers.len() as u64), session, aux);
        }
        for &layer in &self.layers {
            stream.keep_busy(time)?;
            session.send(KvSlice::layer(layer).after(stream.record()?))?;
        }
        finish_after(&stream.record()?, session, aux)
    }
}

/// The layers that the rank holds, in order.
pub fn layers(cache: &KvCache) -> Vec<u32> {
    let layers = cache.description().held().map(|(buffer, ..)| buffer.layer);
    Vec::from_iter(BTreeSet::from_iter(layers))
}

/// As in an engine, the first token is known only once the last layer has ended.
fn finish_after(last_layer: &impl Signal, session: &TxSession, aux: Aux) -> Result<Duration> {
    while !last_layer.fired()? {
        std::thread::yield_now();
    }
    let end = now();
    // Waiting here keeps the graph's clean-up, which takes the driver's lock, out of the transfer's way.
    session.finish(aux).wait()?;
    Ok(end)
}
