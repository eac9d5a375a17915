//! What holds a slice or a grant back: other libraries' CUDA events and streams, and progress words.

use std::ptr::with_exposed_provenance_mut;
use std::sync::Arc;

use disagg_transceiver::{self as rust, CudaEvent, CudaStream, Device};
use pyo3::prelude::*;

use crate::convert::{self, Result, foreign, invalid};
use crate::repr;

/// Holds a slice or a grant back until a `ProgressWord` has come far enough.
#[pyclass(module = "disagg", frozen)]
pub struct Signal(Arc<dyn rust::Signal>);

#[pymethods]
impl Signal {
    /// Whether the word has come that far.
    #[getter]
    fn fired(&self) -> Result<bool> {
        Ok(self.0.fired()?)
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        repr::of(this, &["fired"])
    }
}

pub fn signal_of(after: &Bound<'_, PyAny>) -> Result<Arc<dyn rust::Signal>> {
    if let Ok(signal) = after.cast::<Signal>() {
        return Ok(signal.get().0.clone());
    }
    let (gpu, handle, event): (u32, usize, Py<PyAny>) = foreign("event_of", after)?.extract()?;
    // SAFETY: PyTorch and CuPy use the primary context, and destroy an event only with its object.
    Ok(Arc::new(unsafe { CudaEvent::from_raw(gpu, with_exposed_provenance_mut(handle), event)? }))
}

/// A counter through which `device` says how far it has come. Unlike an event, it works inside a CUDA graph.
///
/// Bump it after each layer, and hold layer n back until it `reaches` the bumps before this step, plus n + 1.
#[pyclass(module = "disagg", frozen)]
pub struct ProgressWord {
    word: rust::ProgressWord,
    device: Device,
}

#[pymethods]
impl ProgressWord {
    #[new]
    #[pyo3(signature = (device=None))]
    fn new(device: Option<&Bound<'_, PyAny>>) -> Result<Self> {
        let device = convert::device(device)?;
        let word = rust::ProgressWord::new(device)?;
        if device.is_gpu() {
            // A graph may bump it at any later time, and nothing here knows when the last one is gone.
            std::mem::forget(word.clone());
        }
        Ok(Self { word, device })
    }

    /// Adds one: after the work queued on `stream` so far, which a graph may capture, or else at once.
    #[pyo3(signature = (stream=None))]
    fn bump(&self, stream: Option<&Bound<'_, PyAny>>) -> Result<()> {
        match (stream, self.device) {
            (None, _) => self.word.bump(),
            (Some(stream), Device::Cuda(gpu)) => {
                let handle = with_exposed_provenance_mut(foreign("stream_of", stream)?.extract()?);
                // SAFETY: the caller's object keeps the stream during this call, and the word is never freed.
                unsafe { CudaStream::from_raw(gpu, handle)? }.bump(&self.word)?;
            }
            (Some(_), _) => return Err(invalid("a stream can bump only a word that was made for its GPU")),
        }
        Ok(())
    }

    /// What to give as `after`, to wait for `value` bumps.
    fn reaches(&self, value: u64) -> Signal {
        Signal(Arc::new(self.word.reaches(value)))
    }

    /// The bumps so far.
    #[getter]
    fn value(&self) -> u64 {
        self.word.value()
    }

    /// "cpu", or "cuda:0" and so on.
    #[getter]
    fn device(&self) -> String {
        convert::device_name(self.device)
    }

    fn __repr__(this: &Bound<'_, Self>) -> PyResult<String> {
        repr::of(this, &["value", "device"])
    }
}
