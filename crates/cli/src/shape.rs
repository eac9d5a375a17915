//! The flags that `bench` and `plan` share: the model, the prompt, and how each side holds its cache.

use std::path::Path;

use clap::Args;
use disagg_transceiver::{
    Buffer, CacheBuilder, DType, Description, KvCacheManager, Layout, LifeCycle, Model, PairTraffic, Result,
    Role, Topology, load_model, traffic,
};
use serde::{Deserialize, Serialize};

use crate::flags::{count, count_within};
use crate::invalid;
use crate::output::counted;

const SIDES: &str = "The prefill and decode sides";

#[derive(Args)]
pub struct Flags {
    /// A built-in name (llama-3.1-8b, deepseek-v3, gpt-oss-20b, ...), a config.json, its folder, or a Hugging Face id
    #[arg(long, default_value = "llama-3.1-8b", help_heading = "Model")]
    model: String,
    /// The cache's element type: bf16, fp16, fp32, fp8, fp8_e5m2, nvfp4, fp8_ds_mla or byte
    ///
    /// Other libraries' names work too, such as bfloat16, float16 and fp8_e4m3.
    #[arg(long, default_value = "bf16", help_heading = "Model")]
    dtype: DType,
    /// The element type of a recurrent state, such as Mamba's [default: the config's]
    #[arg(long, value_name = "DTYPE", help_heading = "Model")]
    state_dtype: Option<DType>,
    /// A draft model for speculative decoding, whose cache moves too; named as --model is
    #[arg(long, value_name = "MODEL", help_heading = "Model")]
    draft: Option<String>,
    /// Add a draft layer that caches what this layer does; may be repeated
    #[arg(long, value_name = "LAYER", help_heading = "Model")]
    draft_like: Vec<u32>,
    /// The prompt's length, such as 2048 or 128K
    #[arg(long, default_value = "2048", value_parser = count_within(1..=1 << 24), help_heading = "Prompt")]
    tokens: u32,
    /// How many of its first tokens the decode side has already, so that they do not move
    #[arg(long, value_name = "TOKENS", default_value = "0", value_parser = count, help_heading = "Prompt")]
    cached_tokens: u32,
    /// How the prefill (context) side is divided into ranks [default: tp2pp2, or tp1 if --gen is given]
    ///
    /// Join any of tpN (tensor parallelism), ppN (pipeline), dpN (attention data) and cpN (context), as in tp2pp2.
    #[arg(long, visible_alias = "prefill", value_name = "TOPOLOGY", help_heading = SIDES)]
    ctx: Option<Topology>,
    /// The same for the decode (generation) side [default: tp4, or tp1 if --ctx is given]
    #[arg(long = "gen", visible_alias = "decode", value_name = "TOPOLOGY", help_heading = SIDES)]
    generation: Option<Topology>,
    /// How the cache lies in memory: v2, v2-nhd, layers, layers-nhd or paged-attention
    ///
    /// v2               A block's layers lie together, as in version 2 of
    ///                  TensorRT-LLM's cache manager. It has the largest fragments.
    /// layers           Each layer has one tensor of keys and one of values.
    /// v2-nhd           As v2, but a block is ordered by token, then by head.
    /// layers-nhd       As layers, in that order too.
    /// paged-attention  The transposed tensors of mistral.rs and candle-vllm.
    #[arg(long, default_value = "v2", help_heading = SIDES, verbatim_doc_comment)]
    layout: Layout,
    /// Another layout for the decode side [default: --layout]
    #[arg(long, value_name = "LAYOUT", help_heading = SIDES)]
    gen_layout: Option<Layout>,
    /// The tokens in one block of the cache
    #[arg(long, value_name = "TOKENS", default_value = "32", value_parser = count_within(1..=1 << 20), help_heading = SIDES)]
    block_tokens: u32,
    /// Another block size for the decode side [default: --block-tokens]
    #[arg(long, value_name = "TOKENS", value_parser = count_within(1..=1 << 20), help_heading = SIDES)]
    gen_block_tokens: Option<u32>,
    #[command(flatten)]
    by_hand: ByHand,
}

/// The cache of a model whose config cannot be read. All its layers are alike.
#[derive(Args)]
#[group(conflicts_with = "model")]
#[command(next_help_heading = "A cache described by hand, instead of --model")]
struct ByHand {
    /// How many layers it has; also give --kv-heads and --head-size, or --latent
    #[arg(long, value_name = "COUNT", value_parser = count, requires = "row")]
    layers: Option<u32>,
    /// The heads of a layer's keys, and of its values
    #[arg(long, value_name = "COUNT", value_parser = count, group = "row", requires_all = ["layers", "head_size"])]
    kv_heads: Option<u32>,
    /// The elements in one of those heads
    #[arg(long, value_name = "COUNT", value_parser = count, requires = "kv_heads", conflicts_with = "latent")]
    head_size: Option<u32>,
    /// For MLA: the elements in a layer's latent vector, its rotary part included
    #[arg(long, value_name = "COUNT", value_parser = count, group = "row", requires = "layers")]
    latent: Option<u32>,
    /// The layers keep only a sliding window of this many tokens
    #[arg(long, value_name = "TOKENS", value_parser = count, requires = "layers")]
    window: Option<u32>,
    /// The layers attend within chunks of this many tokens, and keep only the last
    #[arg(long, value_name = "TOKENS", value_parser = count, requires = "layers", conflicts_with = "window")]
    chunk: Option<u32>,
    /// The layers keep one entry for this many tokens
    #[arg(long, value_name = "TOKENS", value_parser = count, requires = "layers", conflicts_with_all = ["window", "chunk"])]
    compress: Option<u32>,
    /// Each layer also keeps a recurrent state of this many elements, in --state-dtype or else fp32
    #[arg(long, value_name = "COUNT", value_parser = count, requires = "layers")]
    state: Option<u32>,
}

impl ByHand {
    fn model(&self, layers: u32, dtype: DType) -> Result<Model> {
        let life = match (self.window, self.chunk, self.compress) {
            (Some(tokens), ..) => LifeCycle::Window { tokens, sinks: 0 },
            (_, Some(tokens), _) => LifeCycle::Chunked { tokens },
            (.., Some(tokens)) => LifeCycle::Compressed { tokens },
            _ => LifeCycle::Full,
        };
        let states = (0..layers).filter_map(|layer| {
            Some(Buffer::new(layer, Role::SSM_STATE, DType::Fp32, self.state?).life(LifeCycle::PerRequest))
        });
        let buffers = (0..layers).flat_map(|layer| match self.kv_heads.zip(self.head_size) {
            Some((heads, head_size)) => Buffer::attention(layer, heads, head_size, dtype).to_vec(),
            None => Vec::from_iter(self.latent.map(|values| Buffer::new(layer, Role::LATENT, dtype, values))),
        });
        Model::new(layers, buffers.map(|buffer| buffer.life(life)).chain(states))
    }
}

/// One request between two instances.
#[derive(Clone, Serialize, Deserialize)]
pub struct Shape {
    title: String,
    pub model: Model,
    pub tokens: u32,
    pub cached_tokens: u32,
    pub context: Side,
    pub generation: Side,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Side {
    #[serde(with = "as_text")]
    pub topology: Topology,
    #[serde(with = "as_text")]
    layout: Layout,
    block_tokens: u32,
}

impl Flags {
    pub fn resolve(&self) -> Result<Shape> {
        let [context, generation] = match (&self.ctx, &self.generation) {
            (None, None) => [Topology::default().tp(2).pp(2), Topology::default().tp(4)],
            (context, generation) => [context, generation].map(|side| side.clone().unwrap_or_default()),
        };
        let (name, model) = match self.by_hand.layers {
            Some(layers) => (counted(layers, "layer"), self.by_hand.model(layers, self.dtype)?),
            None => (self.model.escape_debug().to_string(), find_model("--model", &self.model, self.dtype)?),
        };
        let mut model =
            self.draft_like.iter().try_fold(model, |model, &layer| model.with_draft_like(layer))?;
        if let Some(draft) = &self.draft {
            model = model.with_draft(&find_model("--draft", draft, self.dtype)?)?;
        }
        let model = match self.state_dtype {
            Some(dtype) => model.with_state_dtype(dtype)?,
            None => model,
        };
        if self.cached_tokens > self.tokens {
            return Err(invalid(format!(
                "--cached-tokens {} is more than --tokens {}",
                self.cached_tokens, self.tokens
            )));
        }
        let has_draft = self.draft.is_some() || !self.draft_like.is_empty();
        Ok(Shape {
            title: format!("{name}{}, {}", if has_draft { " with a draft" } else { "" }, self.dtype),
            model,
            tokens: self.tokens,
            cached_tokens: self.cached_tokens,
            context: Side { topology: context, layout: self.layout, block_tokens: self.block_tokens },
            generation: Side {
                topology: generation,
                layout: self.gen_layout.unwrap_or(self.layout),
                block_tokens: self.gen_block_tokens.unwrap_or(self.block_tokens),
            },
        })
    }
}

fn find_model(flag: &str, name: &str, dtype: DType) -> Result<Model> {
    match Model::named(name, dtype) {
        Err(_) if Path::new(name).exists() => load_model(name, dtype),
        #[cfg(feature = "hub")]
        Err(_) if disagg_hub::is_id(name) => {
            let config = disagg_hub::Hub::from_env()?.file(name, "config.json");
            load_model(
                config.map_err(|error| error.context(format_args!("{flag} names no file or folder")))?,
                dtype,
            )
        }
        Err(error) if !Model::names().any(|known| known.eq_ignore_ascii_case(name)) => {
            Err(error.context(format_args!("{flag} names no file or folder")))
        }
        named => named,
    }
}

impl Shape {
    /// A few MiB between two ranks.
    pub fn small() -> Result<Self> {
        let side = Side { topology: Topology::default(), layout: Layout::V2, block_tokens: 32 };
        let title = String::new();
        let model = Model::named("smollm2-135m", DType::Bf16)?;
        Ok(Self { title, model, tokens: 128, cached_tokens: 0, context: side.clone(), generation: side })
    }

    /// The bytes that one request moves, over all pairs of ranks.
    pub fn bytes(&self) -> Result<u64> {
        Ok(self.traffic()?.iter().map(|pair| pair.bytes).sum())
    }

    /// One rank's cache, with room for `prompts` requests.
    pub fn cache(&self, side: &Side, rank: u32, prompts: u32) -> CacheBuilder {
        let builder = KvCacheManager::builder(&self.model).rank(side.topology.rank(rank));
        builder.layout(side.layout).block_tokens(side.block_tokens).capacity_prompts(prompts, self.tokens)
    }

    /// Every rank of the context side, and of the generation side.
    pub fn describe(&self, prompts: u32) -> Result<[Vec<Description>; 2]> {
        let ranks = |side: &Side| {
            (0..side.topology.size())
                .map(|rank| self.cache(side, rank, prompts).describe())
                .collect::<Result<_>>()
        };
        Ok([ranks(&self.context)?, ranks(&self.generation)?])
    }

    pub fn traffic(&self) -> Result<Vec<PairTraffic>> {
        let [context, generation] = self.describe(1)?;
        traffic(&context, &generation, self.tokens, self.cached_tokens)
    }

    /// The rows above a table.
    pub fn heading(&self) -> Vec<[String; 2]> {
        let side = |Side { topology, layout, block_tokens }: &Side| {
            let ranks = counted(topology.size(), "rank");
            format!("{ranks} ({topology}), layout {layout}, blocks of {}", counted(*block_tokens, "token"))
        };
        let mut prompt = counted(self.tokens, "token");
        if self.cached_tokens > 0 {
            prompt += &format!(", of which the decode side has {}", self.cached_tokens);
        }
        vec![
            ["model".into(), self.title.clone()],
            ["prompt".into(), prompt],
            ["prefill".into(), side(&self.context)],
            ["decode".into(), side(&self.generation)],
        ]
    }
}

mod as_text {
    use std::fmt::Display;
    use std::str::FromStr;

    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(value: &impl Display, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(value)
    }

    pub fn deserialize<'a, D: Deserializer<'a>, T: FromStr<Err: Display>>(
        deserializer: D,
    ) -> Result<T, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}
