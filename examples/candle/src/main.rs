//! Fills a tensor with candle, and a cache with disagg, on the same GPU.

use candle_core::{DType, Tensor};
use disagg_transceiver::{Device, KvCacheManager, Model};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let ones = Tensor::ones(16, DType::F32, &candle_core::Device::new_cuda(0)?)?;
    let model = Model::attention(1, 2, 8, disagg_transceiver::DType::Fp32)?;
    let cache = KvCacheManager::builder(&model).device(Device::Cuda(0)).capacity_tokens(64).build()?;
    cache.regions()[0].fill(1)?;
    println!(
        "{} values in candle's tensor, and {} pages in the cache",
        ones.elem_count(),
        cache.total_pages()
    );
    Ok(())
}
