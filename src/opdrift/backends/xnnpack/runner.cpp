// Runs one inference of a .pte. It takes the flags of ExecuTorch's executor_runner that opdrift needs:
//   runner --model_path FILE --inputs FILE,FILE --output_file STEM [--method_name NAME]
#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor.h>

#include <cstring>
#include <fstream>
#include <iostream>
#include <map>
#include <sstream>

using namespace executorch;

[[noreturn]] static void fail(const std::string& why) {
  std::cerr << why << std::endl;
  std::exit(1);
}

template <typename T>
static T number(const std::string& bytes) {
  T value{};
  std::memcpy(&value, bytes.data(), std::min(sizeof value, bytes.size()));
  return value;
}

int main(int argc, char** argv) {
  std::map<std::string, std::string> flags{{"--method_name", "forward"}};
  for (int n = 1; n + 1 < argc; n += 2) flags[argv[n]] = argv[n + 1];
  extension::Module module(flags["--model_path"]);
  const auto meta = module.method_meta(flags["--method_name"]);
  if (!meta.ok()) fail("The method cannot be read from " + flags["--model_path"]);

  std::vector<runtime::EValue> inputs;
  std::vector<extension::TensorPtr> tensors;
  std::stringstream files(flags["--inputs"]);
  for (std::string file; std::getline(files, file, ',');) {
    std::stringstream content;
    content << std::ifstream(file, std::ios::binary).rdbuf();
    const std::string bytes = content.str();
    const auto tag = meta->input_tag(inputs.size());
    if (!tag.ok()) fail("The method has no input for " + file);
    if (*tag == runtime::Tag::Tensor) {
      const auto info = meta->input_tensor_meta(inputs.size());
      if (bytes.size() != info->nbytes()) fail(file + " has another size than its input");
      // Some kernels read a little past the end of a tensor.
      char* data = static_cast<char*>(std::memcpy(std::calloc(bytes.size() + 128, 1), bytes.data(), bytes.size()));
      tensors.push_back(extension::make_tensor_ptr(
          {info->sizes().begin(), info->sizes().end()}, data, {info->dim_order().begin(), info->dim_order().end()}, {},
          info->scalar_type()));
      inputs.emplace_back(*tensors.back());
    } else if (*tag == runtime::Tag::Int) {
      inputs.emplace_back(number<int64_t>(bytes));
    } else if (*tag == runtime::Tag::Double) {
      inputs.emplace_back(number<double>(bytes));
    } else if (*tag == runtime::Tag::Bool) {
      inputs.emplace_back(number<bool>(bytes));
    } else {
      inputs.emplace_back();
    }
  }

  const auto outputs = module.execute(flags["--method_name"], inputs);
  if (!outputs.ok()) fail("The method failed with error " + std::to_string(static_cast<int>(outputs.error())));
  for (size_t n = 0; n < outputs->size(); ++n) {
    if (!(*outputs)[n].isTensor()) continue;
    const auto& tensor = (*outputs)[n].toTensor();
    std::ofstream(flags["--output_file"] + "-" + std::to_string(n) + ".bin", std::ios::binary)
        .write(static_cast<const char*>(tensor.const_data_ptr()), tensor.nbytes());
  }
}
