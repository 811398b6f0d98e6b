// The built-in chat template. Tools and their calls take the form that Hermes and Qwen made usual, which servers parse.

#include "pptrain/text/chatml.hpp"

#include "pptrain/base/json.hpp"

namespace pptrain {
namespace {

constexpr std::string_view chatml_turns = R"jinja({%- set has_system = messages[0].role == 'system' %}
{%- if tools %}
  {{- '<|im_start|>system\n' }}
  {%- if has_system and messages[0].content %}
    {{- messages[0].content + '\n\n' }}
  {%- endif %}
  {{- 'You can call these functions:\n<tools>\n' }}
  {%- for tool in tools %}
    {{- tool | tojson }}{{- '\n' }}
  {%- endfor %}
  {{- '</tools>\nWrite each call as:\n<tool_call>\n{"name": NAME, "arguments": ARGUMENTS}\n</tool_call><|im_end|>\n' }}
{%- endif %}
{%- for message in (messages[1:] if tools and has_system else messages) %}
  {{- '<|im_start|>' + message.role + '\n' }}
  {%- if message.reasoning_content %}
    {{- '<think>\n' + message.reasoning_content | trim + '\n</think>\n\n' }}
  {%- endif %}
  {%- if message.role == 'tool' %}
    {{- '<tool_response>\n' + (message.content or '') + '\n</tool_response>' }}
  {%- else %}
    {{- message.content or '' }}
  {%- endif %}
  {%- for entry in message.tool_calls or [] %}
    {%- set call = entry.function or entry %}
    {%- set arguments = call.arguments or {} %}
    {{- '\n' if message.content or not loop.first else '' }}
    {{- '<tool_call>\n{"name": ' }}{{- call.name | tojson }}{{- ', "arguments": ' }}
    {{- arguments if arguments is string else arguments | tojson }}{{- '}\n</tool_call>' }}
  {%- endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
  {{- '<|im_start|>assistant\n' }}
{%- endif %}
)jinja";

}  // namespace

std::string chatml_template(const Tokenizer& tokenizer) {
  // A model that has seen a start token before every document works badly without it.
  const std::string start = tokenizer.decode(tokenizer.document_start());
  return (start.empty() ? "" : "{{- " + Json(start).dump() + " }}\n").append(chatml_turns);
}

}  // namespace pptrain
