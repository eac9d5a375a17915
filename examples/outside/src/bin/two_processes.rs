//! Moves a request between two processes, whose caches differ in block size and memory order.

use std::env;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::process::Command;

use disagg_transceiver::*;

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const HEADS: u64 = 4;
const HEAD_SIZE: u64 = 64;
const BLOCKS: u64 = 8;
const TOKENS: u32 = 100;

fn main() -> Outcome {
    let model = Model::attention(2, HEADS as u32, HEAD_SIZE as u32, DType::Bf16)?;
    match env::args().nth(1) {
        None => context(&model),
        Some(params) => generation(&model, &params),
    }
}

fn context(model: &Model) -> Outcome {
    let cache = allocate(model, "BHND", [BLOCKS, HEADS, 32, HEAD_SIZE])?;
    let transceiver = Transceiver::builder(&cache).start_blocking()?;
    let pages = Pages::new(TOKENS, [[6, 1, 4, 3]]);
    for buffer in model.buffers() {
        cache.write(&pages, buffer.layer, &buffer.role, 0, &prefill(buffer))?;
    }
    let tx = transceiver.send(&transceiver.params().with_id(1), &pages)?;
    tx.send(KvSlice::all())?;
    tx.finish(Aux::first_token(42));

    // A router would carry the parameters.
    let generation = Command::new(env::current_exe()?).arg(tx.params().to_json()).status()?;
    assert!(generation.success());
    tx.wait()?;
    // Only now may the blocks be used again.
    Ok(tx.wait_released()?)
}

fn generation(model: &Model, params: &str) -> Outcome {
    let cache = allocate(model, "BNHD", [BLOCKS, 24, HEADS, HEAD_SIZE])?;
    let transceiver = Transceiver::builder(&cache).start_blocking()?;
    let pages = Pages::new(TOKENS, [[2, 7, 0, 5, 3]]);
    let received = transceiver.receive(&RequestParams::from_json(params)?, pages)?.wait()?;

    assert_eq!(received.aux.first_tokens, [42]);
    for buffer in model.buffers() {
        let bytes = cache.read(&received.pages, buffer.layer, &buffer.role, 0..TOKENS)?;
        assert!(bytes == prefill(buffer), "{buffer} differs");
    }
    println!("received {TOKENS} tokens, and every byte is right");
    Ok(())
}

/// A cache with a contiguous tensor of this shape for each layer's keys, and one for its values.
fn allocate(model: &Model, axes: &str, shape: [u64; 4]) -> Result<KvCache> {
    let mut tensors = Vec::new();
    for buffer in model.buffers() {
        let mut pool = vec![0_u16; shape.iter().product::<u64>() as usize];
        let len = size_of_val(&pool[..]) as u64;
        // SAFETY: the region owns the vector, and nothing else refers to it.
        let memory = unsafe { Region::from_raw(Device::Host, pool.as_mut_ptr().cast(), len, pool) }?;
        let tensor = Tensor::contiguous(memory, buffer.dtype, &shape);
        tensors.push(BufferTensor::new(buffer.layer, buffer.role.clone(), tensor, axes));
    }
    KvCache::from_tensors(model, Holding::whole(model), tensors)
}

/// Stands in for the model: bytes that depend on the buffer and on their place in it.
fn prefill(buffer: &Buffer) -> Vec<u8> {
    let hasher = BuildHasherDefault::<DefaultHasher>::new();
    let len = u64::from(TOKENS) * HEADS * buffer.row_bytes();
    (0..len).map(|at| hasher.hash_one((buffer.layer, &buffer.role, at)) as u8).collect()
}
